"""What a script gave before the last edit that changed its results, for the page's before and after."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from qdqlint.report import Conversion, Output, Report
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.rules.summary import precision
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.settings import Settings
from qdqlint.source.yaml_source import source_of

_SAME_DB = 0.05
"""Outputs this close read the same."""


@dataclass(frozen=True, slots=True)
class EarlierConversion:
    """The little of a conversion that is compared. A whole one would double the time to load a record."""

    model: str
    output: Output
    weight_bytes: int
    problems: int
    """Its findings that are errors or warnings."""
    fingerprint: Fingerprint | None = None
    local_sqnr_db: dict[str, float | None] = field(default_factory=dict)
    """Of each layer."""

    def has_the_float_output_of(self, conversion: Conversion) -> bool:
        """Only then are the figures of the two of the same model, on the same inputs."""
        mine, other = self.fingerprint, conversion.fingerprint
        return bool(mine and other and not mine.differs_from(other))


@dataclass(frozen=True, slots=True)
class EarlierResults:
    """The last run before an edit that changed the results, whoever made that edit."""

    created_at: float
    conversions: tuple[EarlierConversion, ...]
    sources: dict[str, str]
    """The text that it had in each file that has changed since."""

    def counterpart(self, index: int, report: Report) -> EarlierConversion | None:
        """The conversion of the same model. If a script converts a model twice, their order tells."""
        model = report.conversions[index].model
        now = [position for position, each in enumerate(report.conversions) if each.model == model]
        then = [each for each in self.conversions if each.model == model]
        return then[now.index(index)] if len(then) == len(now) else None


def earlier_results(
    report: Report, last: Report, last_at: float, kept: EarlierResults | None, settings: Settings
) -> EarlierResults | None:
    """For `report`, which follows `last`. A second run, or an edit that changes nothing, keeps `kept`."""
    edited = {
        path: text
        for path, text in last.sources.items()
        if (now := report.sources.get(path, text)) != text
        and source_of(path, now).meaning != source_of(path, text).meaning
    }
    if not edited or _has_same_results(last, report):
        return kept and replace(kept, sources=edited | kept.sources)
    diagnosis = Diagnosis(last, settings)
    view = DiagnosisView(diagnosis, diagnosis.sources.get)
    conversions = tuple(
        EarlierConversion(
            each.model,
            each.output,
            each.weight_bytes,
            count_problems(view, index),
            each.fingerprint,
            {layer.fqn: layer.local_sqnr_db for layer in each.layers},
        )
        for index, each in enumerate(last.conversions)
    )
    return EarlierResults(last_at, conversions, edited)


def count_problems(view: DiagnosisView, index: int) -> int:
    findings = (finding for each in view.diagnostics for finding in each.findings)
    return sum(x.severity in ("error", "warning") and x.conversion_index in (index, None) for x in findings)


def _has_same_results(last: Report, report: Report) -> bool:
    def is_same(old: Conversion, new: Conversion) -> bool:
        old_db, new_db = old.output.quality_db, new.output.quality_db
        is_as_good = old_db == new_db if old_db is None or new_db is None else abs(old_db - new_db) < _SAME_DB
        return is_as_good and _formats(old) == _formats(new)

    is_as_many = len(last.conversions) == len(report.conversions)
    return is_as_many and all(map(is_same, last.conversions, report.conversions))


def _formats(conversion: Conversion) -> list[tuple[str, str, int]]:
    return [(layer.fqn, precision(layer), layer.weight_bytes) for layer in conversion.layers]
