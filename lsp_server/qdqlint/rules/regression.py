"""The output or a layer is worse than in the report that `check --baseline` names, by more than the margin.

Conversions are matched by their order, and layers by name. A layer counts by its local SQNR. An output that
was measured then and is not now counts as worse. The margin is `baseline-margin-db`.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Finding, place_of
from qdqlint.rules.wording import counted, decibels
from qdqlint.settings import Settings

CODE = "regression"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    def worsening(then: float | None, now: float | None) -> str | None:
        if then is None or now is None or now >= then - settings.baseline_margin_db:
            return None
        return f"{decibels(now)}, down from {decibels(then)} in the baseline"

    if len(report.conversions) < len(settings.baseline) and not report.failure:
        expected = counted(len(settings.baseline), "conversion")
        yield Finding(
            CODE, "error", None, f"the baseline has {expected}, and this run {len(report.conversions)}"
        )
    for index, (conversion, before) in enumerate(zip(report.conversions, settings.baseline, strict=False)):
        lost = (
            "no longer measured" if before.sqnr_db is not None and conversion.output.sqnr_db is None else None
        )
        if change := lost or worsening(before.sqnr_db, conversion.output.sqnr_db):
            yield Finding(CODE, "error", conversion.location, f"the output is {change}", run=index, harm=2.0)
        for layer in conversion.layers:
            now = layer.own_sqnr_db
            if change := worsening(before.layers.get(layer.fqn), now):
                message = f"{layer.fqn}: {change}"
                yield Finding(
                    CODE,
                    "error",
                    place_of(layer, conversion),
                    message,
                    None,
                    index,
                    layer.fqn,
                    layer.impact or 0.0,
                )
