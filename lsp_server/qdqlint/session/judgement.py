"""A report's findings, and its layers by each key that an editor asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from qdqlint import rules
from qdqlint.report import Layer, Location, Module, Report
from qdqlint.rules.finding import Cause, Finding, Severity
from qdqlint.rules.summary import headline
from qdqlint.session.outline import Outline
from qdqlint.settings import Settings
from qdqlint.source.text import Span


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
    def full_text(self) -> str:
        return self.message + (f"\ncause: {self.cause.text}" if self.cause else "")

    @property
    def line(self) -> int:
        return self.span.start.line

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(finding.layer for finding in self.findings if finding.layer))


class Judgement:
    """What follows from a report and the settings alone, and so survives every keystroke."""

    def __init__(self, report: Report, settings: Settings, outlines: Sequence[Outline] = ()) -> None:
        self.report = report
        self.settings = settings
        self.outlines = {outline.path: outline for outline in outlines}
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
        for layers in found.values():
            layers.sort(key=by_impact)
        return found

    @cached_property
    def headlines(self) -> list[str]:
        return [" · ".join(headline(run)) for run in self.report.runs]

    @cached_property
    def layers_by_definition(self) -> dict[Location | None, list[Layer]]:
        found = defaultdict(list)
        for layer in (layer for run in self.report.runs for layer in run.layers):
            found[layer.definition].append(layer)
        return found

    @cached_property
    def modules_by_definition(self) -> dict[tuple[int, Location | None], list[str]]:
        return self._modules_by(lambda module: module.definition)

    @cached_property
    def layers_by_class(self) -> dict[tuple[int, Location | None], tuple[list[str], list[Layer]]]:
        """With the names of the instances."""
        classes = self._modules_by(lambda module: module.class_body).items()
        return {
            (run, body): (names, self.layers_within(run, names)) for (run, body), names in classes if body
        }

    def _modules_by(
        self, place: Callable[[Module], Location | None]
    ) -> dict[tuple[int, Location | None], list[str]]:
        found = defaultdict(list)
        for index, run in enumerate(self.report.runs):
            for module in run.tree:
                found[index, place(module)].append(module.name)
        return found

    @cached_property
    def findings_by_place(self) -> dict[tuple[Location | None, str | None, str], list[Finding]]:
        """A library model's thousands of findings share a place, and need to be moved only once."""
        found = defaultdict(list)
        for finding in self.findings:
            found[finding.location, finding.quoted, finding.code].append(finding)
        return found

    @cached_property
    def findings_by_layer(self) -> dict[tuple[int | None, str | None], list[Finding]]:
        found = defaultdict(list)
        for finding in self.findings:
            found[finding.run, finding.layer].append(finding)
        return found

    @cached_property
    def outline_diagnostics(self) -> list[Diagnostic]:
        return [
            Diagnostic(outline.path, outline.span(finding.layer), finding.message, (finding,))
            for outline in self.outlines.values()
            for finding in self.findings
            if finding.run == outline.run and finding.layer and finding.layer in outline.lines
        ]

    def layers_within(self, run: int, modules: Iterable[str]) -> list[Layer]:
        """Worst first."""
        found = {layer.fqn: layer for module in modules for layer in self._by_ancestor[run].get(module, ())}
        return sorted(found.values(), key=lambda layer: -(layer.impact or 0.0))

    @cached_property
    def _by_ancestor(self) -> list[dict[str, list[Layer]]]:
        tables: list[dict[str, list[Layer]]] = [defaultdict(list) for _ in self.report.runs]
        for table, run in zip(tables, self.report.runs, strict=True):
            for layer in run.layers:
                parts = layer.fqn.split(".")
                for depth in range(len(parts) + 1):
                    table[".".join(parts[:depth])].append(layer)
        return tables


def by_impact(entry: tuple[int, Layer]) -> float:
    return -(entry[1].impact or 0.0)
