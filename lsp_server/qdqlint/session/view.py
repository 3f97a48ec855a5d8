"""A report's findings as diagnostics on the text as it is now. The CLI and the server show the same ones."""

from __future__ import annotations

from functools import cached_property, lru_cache

from qdqlint.report import Layer, Location
from qdqlint.rules.finding import Finding
from qdqlint.rules.wording import listed
from qdqlint.session.judgement import Diagnostic, Judgement, by_impact
from qdqlint.session.record import Texts
from qdqlint.source.anchors import anchors
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Source, Span, parsed


class View:
    def __init__(self, judgement: Judgement, texts: Texts) -> None:
        self.judgement = judgement
        self.report = judgement.report
        self.source = lru_cache(maxsize=None)(texts)
        self.move = lru_cache(maxsize=None)(self._move)

    def _move(self, location: Location) -> Location | None:
        then, now = self.report.sources.get(location.path), self.source(location.path)
        if then is None:
            return location
        return None if now is None else anchors(parsed(then), now).move(location)

    def span(self, location: Location, quoted: str | None = None) -> Span | None:
        moved = self.move(location)
        return span_of(self.source(moved.path) or Source(""), moved, quoted) if moved else None

    def line_of(self, location: Location | None, path: str) -> int | None:
        """Where `location` is now, if it is in that file."""
        moved = self.move(location) if location and location.path == path else None
        return moved.line if moved else None

    def layers_on(self, path: str, line: int) -> list[tuple[int, Layer]]:
        """With the index of their run, worst first."""
        if outline := self.judgement.outlines.get(path):
            layer = self.judgement.layer(outline.run, outline.name_on(line))
            return [(outline.run, layer)] if layer else []
        places = self.judgement.layers_by_location.items()
        lists = [layers for location, layers in places if self.line_of(location, path) == line]
        if len(lists) == 1:
            return lists[0]
        return sorted(
            {(run, layer.fqn): (run, layer) for each in lists for run, layer in each}.values(), key=by_impact
        )

    def diagnostics_in(self, path: str) -> list[Diagnostic]:
        found = self.judgement.outline_diagnostics if path in self.judgement.outlines else self.diagnostics
        return [diagnostic for diagnostic in found if diagnostic.path == path]

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Worst first."""
        groups: dict[tuple[str, int, str], tuple[Span, list[Finding]]] = {}
        for (place, quoted, code), findings in self.judgement.findings_by_place.items():
            location = place or Location(self.report.script, 1)
            span = self.span(location, quoted)
            if span is None and code == "script-error":
                location = Location(self.report.script, 1)
                span = (self.source(location.path) or Source("")).line_span(1)
            source = self.source(location.path)
            if span and not (source and source.ignores(span.start.line, code)):
                key = location.path, span.start.line, code
                if key in groups:
                    span, findings = groups[key][0], sorted(groups[key][1] + findings, key=Finding.rank)
                groups[key] = span, findings
        return [
            Diagnostic(path, span, self._message(findings), tuple(findings))
            for (path, _, _), (span, findings) in groups.items()
        ]

    def _message(self, findings: list[Finding]) -> str:
        worst, message = findings[0], findings[0].message
        if len(self.report.runs) > 1 and worst.run is not None:
            message += f" [{self.report.runs[worst.run].name}]"
        others = [each.layer or each.message for each in findings[1:] if each.severity == worst.severity]
        others = [each for each in dict.fromkeys(others) if each not in (worst.layer, worst.message)]
        return f"{message}; also {listed(others)}" if others else message
