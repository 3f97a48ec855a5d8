"""A report's findings as diagnostics on the text as it is now. The CLI and the server show the same ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeVar

from qdqlint.report import Layer, Location
from qdqlint.rules.finding import Finding
from qdqlint.session.diagnosis import Diagnosis, Diagnostic, by_impact
from qdqlint.session.places import Places
from qdqlint.session.record import Texts
from qdqlint.source.anchors import Anchors, anchors
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Position, Source, Span

T = TypeVar("T")


class View:
    def __init__(self, diagnosis: Diagnosis, texts: Texts) -> None:
        self.diagnosis = diagnosis
        self.report = diagnosis.report
        self.source = lru_cache(maxsize=None)(texts)
        self._diagnostics: list[Diagnostic] | None = None
        self._anchors: dict[str, Anchors | None] = {}
        self._spans: dict[tuple[Location, str | None], Span | None] = {}

    def _carrier(self, path: str) -> Anchors | None:
        """None for a file that did not run, or is gone."""
        if path not in self._anchors:
            then = self.diagnosis.sources.get(path)
            now = then and self.source(path)
            self._anchors[path] = anchors(then, now) if then and now else None
        return self._anchors[path]

    def move(self, location: Location) -> Location | None:
        if carrier := self._carrier(location.path):
            return carrier.move(location)
        return None if location.path in self.report.sources else location

    def span(self, location: Location, quoted: str | None = None) -> Span | None:
        if (key := (location, quoted)) not in self._spans:
            if carrier := self._carrier(location.path):
                self._spans[key] = carrier.span(location, quoted)
            else:
                moved = self.move(location)
                self._spans[key] = (
                    span_of(self.source(moved.path) or Source(""), moved, quoted) if moved else None
                )
        return self._spans[key]

    def code_end(self, path: str, line: int) -> Position:
        source, there = self._stand_in(path, line)
        return Position(line, source.code_end(there).column)

    def _stand_in(self, path: str, line: int) -> tuple[Source, int]:
        carrier = self._carrier(path)
        return carrier.stand_in(line) if carrier else (self.source(path) or Source(""), line)

    def on_lines(self, places: Places[T], path: str, lines: range) -> dict[int, list[T]]:
        """What is now on each of `lines`. Only what may have landed there is moved."""
        carrier = self._carrier(path)
        found = defaultdict(list)
        for location, item in places.touching(path, carrier.origins(lines) if carrier else [lines]):
            if (line := self.line_of(location, path)) and line in lines:
                found[line].append(item)
        return found

    def on_line(self, places: Places[T], path: str, line: int) -> list[T]:
        return self.on_lines(places, path, range(line, line + 1)).get(line, [])

    def line_of(self, location: Location | None, path: str) -> int | None:
        """Where `location` is now, if it is in that file."""
        moved = self.move(location) if location and location.path == path else None
        return moved.line if moved else None

    def layers_on(self, path: str, line: int) -> list[tuple[int, Layer]]:
        """With the index of their run, worst first."""
        if outline := self.diagnosis.outlines.get(path):
            layer = self.diagnosis.layer(outline.run, outline.name_on(line))
            return [(outline.run, layer)] if layer else []
        lists = self.on_line(self.diagnosis.layers_by_location, path, line)
        if len(lists) == 1:
            return lists[0]
        return sorted(
            {(run, layer.fqn): (run, layer) for each in lists for run, layer in each}.values(), key=by_impact
        )

    def diagnostics_in(self, path: str) -> list[Diagnostic]:
        found = self.diagnosis.outline_diagnostics if path in self.diagnosis.outlines else self.diagnostics
        return [diagnostic for diagnostic in found if diagnostic.path == path]

    def diagnostics_on(self, path: str, lines: range) -> list[Diagnostic]:
        """Without placing those of other lines."""
        # A failure whose line is gone shows on the first one.
        if path in self.diagnosis.outlines or (self.report.failure and 1 in lines):
            return [each for each in self.diagnostics_in(path) if each.line in lines]
        carrier = self._carrier(path)
        near = self.diagnosis.findings_by_line.touching(path, carrier.origins(lines) if carrier else [lines])
        here = (findings for location, findings in near if (self.line_of(location, path) or 0) in lines)
        return list(filter(None, self._placed(here)))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Worst first."""
        for _ in self.place_diagnostics():
            pass
        return self._diagnostics or []

    def place_diagnostics(self) -> Iterator[None]:
        """Works out `diagnostics` in small steps."""
        if self._diagnostics is None:
            found = []
            for diagnostic in self._placed(self.diagnosis.findings_by_place.values()):
                found.append(diagnostic)
                yield
            self._diagnostics = list(filter(None, found))

    def _placed(self, places: Iterable[list[Finding]]) -> Iterator[Diagnostic | None]:
        """None stands for a step of work that has no result yet."""
        groups: dict[tuple[str, int, str], tuple[Span, list[Finding]]] = {}
        for findings in places:
            quoted, code = findings[0].quoted, findings[0].code
            location = findings[0].location or Location(self.report.script, 1)
            span = self.span(location, quoted)
            if span is None and code == "script-error":
                location = Location(self.report.script, 1)
                span = (self.source(location.path) or Source("")).line_span(1)
            if span and not self._is_silenced(location.path, span.start.line, code):
                key = location.path, span.start.line, code
                if key in groups:
                    span, findings = groups[key][0], sorted(groups[key][1] + findings, key=Finding.rank)
                groups[key] = span, findings
            yield None
        for (path, _, _), (span, findings) in groups.items():
            yield Diagnostic(path, span, self.diagnosis.message(findings), tuple(findings))

    def _is_silenced(self, path: str, line: int, code: str) -> bool:
        source, there = self._stand_in(path, line)
        return source.ignores(there, code)
