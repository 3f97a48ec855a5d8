"""A report's findings, and its layers by each key that an editor asks for."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Generic, TypeVar

from qdqlint import rules
from qdqlint.fixes.estimates import Estimator
from qdqlint.printable import printable
from qdqlint.report import Layer, Location, Report
from qdqlint.rules.finding import Cause, Finding, Severity
from qdqlint.rules.fix_types import RenamePattern
from qdqlint.rules.summary import by_impact, headline, is_all_float
from qdqlint.rules.wording import listed
from qdqlint.session.diagnostics.outline import Outline
from qdqlint.settings import Settings
from qdqlint.source.text import Source, Span
from qdqlint.source.yaml_source import source_of

K = TypeVar("K")
T = TypeVar("T")
IndexedLayer = tuple[int, Layer]
"""A layer, with the index of its conversion."""


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One or more findings, placed on a line of today's text."""

    path: str
    span: Span
    message: str
    findings: tuple[Finding, ...]
    """Those of one code on one line, or on one pattern, worst first."""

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
    def shows_fixes(self) -> bool:
        """Whether they are shown without being asked for."""
        return self.severity == "warning" or self.findings[0].fix is not None

    @property
    def full_text(self) -> str:
        return printable(self.message) + (f"\ncause: {printable(self.cause.text)}" if self.cause else "")

    @property
    def line(self) -> int:
        return self.span.start.line

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(finding.layer for finding in self.findings if finding.layer))


class LineIndex(Generic[T]):
    """Items that have a location, found by the lines on which that location starts or ends."""

    def __init__(self, entries: Iterable[tuple[Location | None, T]]) -> None:
        self._entries = [(location, item) for location, item in entries if location]
        self._by_line: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (location, _) in enumerate(self._entries):
            self._by_line[location.path][location.line].append(index)
            if location.call_end and location.call_end[0] != location.line:
                self._by_line[location.path][location.call_end[0]].append(index)

    def touching(self, path: str, stretches: Iterable[range]) -> list[tuple[Location, T]]:
        """Those that start or end on these lines of the text that ran, in the order they were given in."""
        by_line = self._by_line.get(path, {})
        found: set[int] = set()
        for stretch in stretches:
            # An editor may ask for "all lines" with the largest number that it knows.
            for line in stretch if len(stretch) < len(by_line) else filter(stretch.__contains__, by_line):
                found.update(by_line.get(line, ()))
        return [self._entries[index] for index in sorted(found)]


class Diagnosis:
    """A report's findings and lookup tables. They follow from no current text, so keystrokes keep them."""

    def __init__(self, report: Report, settings: Settings, outlines: Sequence[Outline] = ()) -> None:
        self.report = report
        self.settings = settings
        self.outlines = {outline.path: outline for outline in outlines}
        self.findings = rules.check(report, settings)
        self._messages: dict[tuple[Location | None, str | None, str], str] = {}
        self._within: dict[tuple[int, tuple[str, ...]], list[IndexedLayer]] = {}

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The texts that ran."""
        return {path: source_of(path, text) for path, text in self.report.sources.items()}

    @cached_property
    def estimators(self) -> list[Estimator]:
        return [Estimator(conversion, index) for index, conversion in enumerate(self.report.conversions)]

    @cached_property
    def wiping_layers(self) -> list[list[Layer]]:
        """For each conversion, those that wipe out a part of its output."""
        return [[layer for layer in each.layers if layer.wipes] for each in self.report.conversions]

    @cached_property
    def _layers(self) -> list[dict[str, Layer]]:
        return [conversion.layers_by_name() for conversion in self.report.conversions]

    def layer(self, index: int, name: str | None) -> Layer | None:
        return self._layers[index].get(name or "")

    def outline_location(self, index: int, name: str) -> Location | None:
        outline = next((each for each in self.outlines.values() if each.conversion_index == index), None)
        return Location(outline.path, outline.lines[name]) if outline and name in outline.lines else None

    @cached_property
    def headlines(self) -> list[str]:
        return [" · ".join(headline(conversion)) for conversion in self.report.conversions]

    @cached_property
    def layers_by_location(self) -> LineIndex[list[IndexedLayer]]:
        """Where they are defined or called, worst first."""
        found = grouped(
            (location, (index, layer))
            for index, layer in self._own_layers()
            for location in dict.fromkeys((layer.definition, *layer.calls))
        )
        return LineIndex((location, self.worst_first(layers)) for location, layers in found.items())

    @cached_property
    def layers_by_definition(self) -> LineIndex[list[IndexedLayer]]:
        """Worst first."""
        found = grouped((layer.definition, (index, layer)) for index, layer in self._own_layers())
        return LineIndex((location, self.worst_first(layers)) for location, layers in found.items())

    def _own_layers(self) -> list[IndexedLayer]:
        return [(index, x) for index, each in enumerate(self.report.conversions) for x in each.own_layers]

    @cached_property
    def modules_by_definition(self) -> LineIndex[tuple[int, list[str]]]:
        """The index of their conversion, and their names."""
        modules = self._modules_by("definition").items()
        return LineIndex((location, (index, names)) for (index, location), names in modules)

    @cached_property
    def modules_by_class(self) -> LineIndex[tuple[int, list[str]]]:
        """The same for the instances of a user's class that have layers, at the line of `class`."""
        bodies = self._modules_by("class_body").items()
        paths = {body.path for (_, body), _ in bodies if body}
        classes = {path: _class_lines(self.sources[path]) for path in paths if path in self.sources}
        return LineIndex(
            (Location(body.path, line), (index, names))
            for (index, body), names in bodies
            if body
            and (line := classes.get(body.path, {}).get(body.line))
            and self.layers_within(index, names)
        )

    def _modules_by(self, field: str) -> dict[tuple[int, Location | None], list[str]]:
        trees = enumerate(conversion.tree for conversion in self.report.conversions)
        return grouped(((index, getattr(each, field)), each.name) for index, tree in trees for each in tree)

    @cached_property
    def findings_by_place(self) -> dict[tuple[Location | None, str | None, str], list[Finding]]:
        """A library model's thousands of findings share a place, and need to be moved only once."""
        return grouped(((each.location, each.quoted, each.code), each) for each in self.findings)

    @cached_property
    def findings_by_line(self) -> LineIndex[list[Finding]]:
        start = Location(self.report.script, 1)
        return LineIndex((place or start, each) for (place, _, _), each in self.findings_by_place.items())

    @cached_property
    def flagged_layers(self) -> set[tuple[int | None, str | None]]:
        """Those with a finding, by the index of their conversion and their name."""
        return {(finding.conversion_index, finding.layer) for finding in self.findings}

    @cached_property
    def serious_by_layer(self) -> dict[tuple[int | None, str | None], list[Finding]]:
        """The errors and warnings that concern each, under the same keys and worst first."""
        serious = (each for each in self.findings if each.is_serious)
        return grouped((key, finding) for finding in serious for key in self._concerned_by(finding))

    @cached_property
    def mistakes(self) -> dict[int | None, list[Finding]]:
        """For each conversion, the findings that have to be mended before its layers' figures mean much."""
        idle = {index for index, each in enumerate(self.report.conversions) if is_all_float(each)}
        serious = (each for each in self.findings if each.is_serious)
        found = (x for x in serious if rules.is_a_mistake(x) or x.conversion_index in idle)
        return grouped((each.conversion_index, each) for each in found)

    def _concerned_by(self, finding: Finding) -> Iterator[tuple[int | None, str | None]]:
        """Also the layers that a misspelled override was meant for, in each model that it serves."""
        yield from ((finding.conversion_index, name) for name in (finding.layer, *finding.victims))
        if not isinstance(fix := finding.fix, RenamePattern):
            return
        for index, conversion in enumerate(self.report.conversions):
            for each in conversion.overrides:
                if (each.location or conversion.location, each.pattern) == (fix.location, fix.old):
                    names = each.meant or [fix.new]
                    yield from ((index, layer.fqn) for layer in self._descendants(index, names))

    def worst_first(self, layers: Iterable[IndexedLayer]) -> list[IndexedLayer]:
        """An error or a warning counts for more than any share of the output's error."""

        def rank(entry: IndexedLayer) -> tuple[float, ...]:
            index, layer = entry
            if findings := self.serious_by_layer.get((index, layer.fqn)):
                return 0, *findings[0].rank(), findings[0].layer != layer.fqn, by_impact(layer)
            return 1, by_impact(layer)

        return sorted(layers, key=rank)

    @cached_property
    def outline_diagnostics(self) -> list[Diagnostic]:
        return [
            Diagnostic(outline.path, outline.span(finding.layer), finding.message, (finding,))
            for outline in self.outlines.values()
            for finding in self.findings
            if finding.conversion_index == outline.conversion_index
            and finding.layer
            and finding.layer in outline.lines
        ]

    def message(self, findings: list[Finding]) -> str:
        """For those of one code on one line."""
        worst = findings[0]
        if findings is not self.findings_by_place.get(place := (worst.location, worst.quoted, worst.code)):
            return self._message(findings)
        if place not in self._messages:
            self._messages[place] = self._message(findings)
        return self._messages[place]

    def _message(self, findings: list[Finding]) -> str:
        worst, message = findings[0], findings[0].message
        if len(self.report.conversions) > 1 and worst.conversion_index is not None:
            message += f" [{self.report.conversions[worst.conversion_index].name}]"
        others = [each.layer or each.message for each in findings[1:] if each.severity == worst.severity]
        others = [each for each in dict.fromkeys(others) if each not in (worst.layer, worst.message)]
        return f"{message}; also {listed(others)}" if others else message

    def layers_within(self, index: int, modules: Iterable[str]) -> list[IndexedLayer]:
        """Worst first."""
        if (key := (index, tuple(modules))) not in self._within:
            self._within[key] = self.worst_first((index, each) for each in self._descendants(*key))
        return self._within[key]

    def _descendants(self, index: int, modules: Iterable[str]) -> Iterable[Layer]:
        return {x.fqn: x for name in modules for x in self._by_ancestor[index].get(name, ())}.values()

    @cached_property
    def _by_ancestor(self) -> list[dict[str, list[Layer]]]:
        def ancestors(layer: Layer) -> list[str]:
            return ["", *accumulate(layer.fqn.split("."), "{}.{}".format)]

        layers = (conversion.layers for conversion in self.report.conversions)
        return [grouped((name, layer) for layer in each for name in ancestors(layer)) for each in layers]


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    found = defaultdict(list)
    for key, item in pairs:
        found[key].append(item)
    return found


def _class_lines(source: Source) -> dict[int, int]:
    """For each line inside a class, the first line of the innermost one."""
    classes = (node for node in source.nodes if isinstance(node, ast.ClassDef))
    return {line: each.lineno for each in classes for line in range(each.lineno, (each.end_lineno or 0) + 1)}
