"""A report's findings as diagnostics on the text as it is now. The CLI and the server show the same ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import TypeVar

from qdqlint.report import Layer, Location
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import by_impact
from qdqlint.session.diagnostics.diagnosis import Diagnosis, Diagnostic, IndexedLayer, LineIndex
from qdqlint.session.disk import Texts
from qdqlint.source.anchors import Anchors, anchors
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Position, Source, Span

T = TypeVar("T")


class DiagnosisView:
    """A diagnosis on one version of the user's text. Each edit of that text takes a new view."""

    def __init__(self, diagnosis: Diagnosis, texts: Texts) -> None:
        self.diagnosis = diagnosis
        self.report = diagnosis.report
        self.source = lru_cache(maxsize=None)(texts)
        self._diagnostics: list[Diagnostic] | None = None
        self._anchors: dict[str, Anchors | None] = {}
        self._spans: dict[tuple[Location, str | None], Span | None] = {}

    def _anchors_of(self, path: str) -> Anchors | None:
        """None for a file that did not run, or is gone."""
        if path not in self._anchors:
            then = self.diagnosis.sources.get(path)
            now = then and self.source(path)
            self._anchors[path] = anchors(then, now) if then and now else None
        return self._anchors[path]

    def move(self, location: Location) -> Location | None:
        if file := self._anchors_of(location.path):
            return file.move(location)
        return None if location.path in self.report.sources else location

    def span(self, location: Location, quoted: str | None = None) -> Span | None:
        if (key := (location, quoted)) not in self._spans:
            if file := self._anchors_of(location.path):
                self._spans[key] = file.span(location, quoted)
            elif location.path in self.report.sources:
                self._spans[key] = None
            else:
                self._spans[key] = span_of(self.source(location.path) or Source(""), location, quoted)
        return self._spans[key]

    def code_end(self, path: str, line: int) -> Position:
        source, there = self._stand_in(path, line)
        return Position(line, source.code_end(there).column)

    def _stand_in(self, path: str, line: int) -> tuple[Source, int]:
        file = self._anchors_of(path)
        return file.stand_in(line) if file else (self.source(path) or Source(""), line)

    def on_lines(self, index: LineIndex[T], path: str, lines: range) -> Iterator[tuple[int, T]]:
        """What is now on `lines`, with its line. Only what may have landed there is moved."""
        file = self._anchors_of(path)
        for location, item in index.touching(path, file.origins(lines) if file else [lines]):
            if (line := self.line_of(location, path)) and line in lines:
                yield line, item

    def on_line(self, index: LineIndex[T], path: str, line: int) -> list[T]:
        return [item for _, item in self.on_lines(index, path, range(line, line + 1))]

    def line_of(self, location: Location | None, path: str) -> int | None:
        """Where `location` is now, if it is in that file."""
        moved = self.move(location) if location and location.path == path else None
        return moved.line if moved else None

    def layers_on(self, path: str, line: int) -> list[IndexedLayer]:
        """Worst first."""
        if outline := self.diagnosis.outlines.get(path):
            layer = self.diagnosis.layer(outline.conversion_index, outline.names.get(line))
            return [(outline.conversion_index, layer)] if layer else []
        lists = self.on_line(self.diagnosis.layers_by_location, path, line)
        if len(lists) == 1:
            return lists[0]
        distinct = {(index, layer.fqn): (index, layer) for each in lists for index, layer in each}
        return self.diagnosis.worst_first(distinct.values())

    def worst_of(self, layers: Sequence[IndexedLayer]) -> IndexedLayer:
        """Of layers that are sorted worst first, which takes no account of `# qdqlint: ignore`."""
        index, first = layers[0]
        if (index, first.fqn) not in self.diagnosis.serious_by_layer:
            return layers[0]
        flagged = (each for each in layers if self.problem_of_layer(*each))
        return next(flagged, None) or min(layers, key=lambda each: by_impact(each[1]))

    def problem_of_layer(self, index: int, layer: Layer) -> Finding | None:
        """The worst error or warning that concerns it, on whichever line that shows."""
        return next(filter(self._is_shown, self.diagnosis.serious_by_layer.get((index, layer.fqn), ())), None)

    def problem_of_model(self, index: int) -> Finding | None:
        serious = takewhile(lambda each: each.is_serious, self.diagnosis.findings)
        return next((x for x in serious if x.conversion_index == index and self._is_shown(x)), None)

    def mistake_of_model(self, index: int) -> Finding | None:
        return next(filter(self._is_shown, self.diagnosis.mistakes.get(index, ())), None)

    def _is_shown(self, finding: Finding) -> bool:
        location = finding.location or Location(self.report.script, 1)
        span = self.span(location, finding.quoted)
        return span is not None and not self._is_silenced(location.path, span.start.line, finding.code)

    def conversions_on(self, path: str, lines: range) -> list[int]:
        """The indices of those that are converted there, or whose global config is made there."""
        found = []
        for index, each in enumerate(self.report.conversions):
            places = [each.location, *(each.overrides[x].location for x in each.defaults())]
            places += [each.config.built, each.config.used] if each.config else []
            if any((line := self.line_of(place, path)) and line in lines for place in places):
                found.append(index)
        return found

    def diagnostics_in(self, path: str) -> list[Diagnostic]:
        found = self.diagnosis.outline_diagnostics if path in self.diagnosis.outlines else self.diagnostics
        return [diagnostic for diagnostic in found if diagnostic.path == path]

    def diagnostics_on(self, path: str, lines: range) -> list[Diagnostic]:
        """Without placing those of other lines."""
        # A failure whose line is gone shows on the first one.
        if path in self.diagnosis.outlines or (self.report.failure and 1 in lines):
            return [each for each in self.diagnostics_in(path) if each.line in lines]
        here = (findings for _, findings in self.on_lines(self.diagnosis.findings_by_line, path, lines))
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
        groups: dict[tuple[str, int, str, Span | None], tuple[Span, list[Finding]]] = {}
        for findings in places:
            quoted, code = findings[0].quoted, findings[0].code
            location = findings[0].location or Location(self.report.script, 1)
            span = self.span(location, quoted)
            if span is None and code == "script-error":
                location = Location(self.report.script, 1)
                span = (self.source(location.path) or Source("")).line_span(1)
            if span and not self._is_silenced(location.path, span.start.line, code):
                # Each pattern of a list has its own columns, and its own fix.
                key = location.path, span.start.line, code, span if quoted else None
                if key in groups:
                    span, findings = groups[key][0], sorted(groups[key][1] + findings, key=Finding.rank)
                groups[key] = span, findings
            yield None
        for (path, *_), (span, findings) in groups.items():
            yield Diagnostic(path, span, self.diagnosis.message(findings), tuple(findings))

    def _is_silenced(self, path: str, line: int, code: str) -> bool:
        source, there = self._stand_in(path, line)
        return code != "script-error" and source.ignores(there, code)
