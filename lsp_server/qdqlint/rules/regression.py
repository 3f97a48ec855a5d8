"""The output or a layer is worse than in the report that `check --baseline` names.

    the output is 16.1 dB, down from 30.5 dB in the baseline

It is reported if its SQNR fell by more than `baseline-margin-db`, and so is an output or a conversion that
has gone missing. Undo the change that caused it, or accept it by writing a new baseline. Conversions are
matched by their order and layers by their name, so a layer that was renamed is not compared.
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
        message = f"the baseline has {expected}, and this run {len(report.conversions)}"
        yield Finding(CODE, "error", None, message)
    for index, (conversion, before) in enumerate(zip(report.conversions, settings.baseline, strict=False)):
        then, now = before.sqnr_db, conversion.output.sqnr_db
        if change := "no longer measured" if then is not None and now is None else worsening(then, now):
            yield Finding(
                CODE,
                "error",
                conversion.location,
                f"the output is {change}",
                conversion_index=index,
                harm=2.0,
            )
        for layer in conversion.layers:
            if change := worsening(before.layers.get(layer.fqn), layer.own_sqnr_db):
                place, message = place_of(layer, conversion), f"{layer.fqn}: {change}"
                yield Finding(CODE, "error", place, message, None, index, layer.fqn, layer.impact or 0.0)
