"""A report's findings as diagnostics on the text as it is now. The CLI and the server show the same ones."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache

from qdqlint import rules
from qdqlint.report import Layer, Location, Report
from qdqlint.rules.finding import Cause, Finding, Severity
from qdqlint.rules.wording import listed
from qdqlint.session.record import Texts
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Source, Span, parsed


@dataclass(frozen=True, slots=True)
class Diagnostic:
    path: str
    span: Span
    message: str
    findings: tuple[Finding, ...]
    """Those of one code on one line, worst first."""

    @property
    def code(self) -> str:
        return self.findings[0].code

    @property
    def severity(self) -> Severity:
        return self.findings[0].severity

    @property
    def cause(self) -> Cause | None:
        return self.findings[0].cause

    @property
    def line(self) -> int:
        return self.span.start.line

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(finding.layer for finding in self.findings if finding.layer))


class Judgement:
    """What follows from a report and the settings alone, and so survives every keystroke."""

    def __init__(self, report: Report, settings: Settings) -> None:
        self.report = report
        self.settings = settings
        self.findings = rules.check(report, settings)

    @cached_property
    def _layers(self) -> list[dict[str, Layer]]:
        return [run.layers_by_name() for run in self.report.runs]

    def layer(self, run: int, name: str | None) -> Layer | None:
        return self._layers[run].get(name or "")

    @cached_property
    def layers_by_location(self) -> dict[Location, list[tuple[int, Layer]]]:
        found = defaultdict(list)
        for index, run in enumerate(self.report.runs):
            for layer in run.layers:
                for location in dict.fromkeys(filter(None, (layer.definition, *layer.calls))):
                    found[location].append((index, layer))
        return found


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

    def layers_on(self, path: str, line: int) -> list[tuple[int, Layer]]:
        """With the index of their run, worst first."""
        found = {}
        for location, layers in self.judgement.layers_by_location.items():
            if location.path == path and (moved := self.move(location)) and moved.line == line:
                found.update({(index, layer.fqn): (index, layer) for index, layer in layers})
        return sorted(found.values(), key=lambda entry: -(entry[1].impact or 0.0))

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Worst first."""
        groups: dict[tuple[str, int, str], tuple[Span, list[Finding]]] = {}
        for finding in self.judgement.findings:
            location = finding.location or Location(self.report.script, 1)
            span = self.span(location, finding.quoted)
            if span is None and finding.code == "script-error":
                location = Location(self.report.script, 1)
                span = (self.source(location.path) or Source("")).line_span(1)
            source = self.source(location.path)
            if span and not (source and source.ignores(span.start.line, finding.code)):
                groups.setdefault((location.path, span.start.line, finding.code), (span, []))[1].append(
                    finding
                )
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
