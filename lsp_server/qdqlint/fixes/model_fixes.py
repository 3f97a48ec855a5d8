"""The fixes for a model as a whole, which the planner finds without a trial."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qdqlint.fixes.estimates import CLEARLY_DB, WORTH_SHOWING_DB, EstimatedEffect, ModelFixes
from qdqlint.fixes.plans import fix_of, planner_for
from qdqlint.fixes.poor_figures import least_good_db
from qdqlint.planner.forecast import Forecast, quality_db
from qdqlint.planner.moves import Freedom
from qdqlint.planner.plan import Plan
from qdqlint.planner.planner import MOST_FLOAT_SHARE, free_bytes, front_of
from qdqlint.report import Conversion, Report
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.rules.fix_types import Fix, SetConfig

_CHOICES = 3
_MOST_LAYERS = 1000
"""A larger model is offered only changes of the default, since its exceptions take seconds to plan."""
_DOUBTED_GAIN = 0.25
"""Each choice in a longer edit also picks up the estimates' noise, so this part of its gain is doubted."""
_GROWTH_DB = 10.0
"""What a step up has to gain for each doubling of the size."""


def model_fixes(report: Report, index: int, threshold_db: float) -> ModelFixes:
    conversion = report.conversions[index]
    loss, present_bytes = conversion.output.loss, conversion.weight_bytes
    planner, forecast = planner_for(report, index, loss), Forecast(conversion, loss)
    present_db, most_bytes = quality_db(conversion, loss), free_bytes(conversion)
    enough_db = least_good_db(conversion, threshold_db)
    positions = {layer.fqn: position for position, layer in enumerate(conversion.layers)}

    def reaching(least_db: float, plans: Iterable[Plan]) -> list[Plan]:
        return [x for x in plans if x.float_share <= MOST_FLOAT_SHARE and forecast.quality_db(x) >= least_db]

    def penalty_db(plan: Plan) -> float:
        is_one_change = len(plan.default) == 1 and not plan.exceptions
        return plan.penalty_db + (
            0 if is_one_change else _DOUBTED_GAIN * (forecast.quality_db(plan) - present_db)
        )

    def merit_db(plan: Plan) -> float:
        return forecast.quality_db(plan) - penalty_db(plan)

    def merit_for_its_size_db(plan: Plan) -> float:
        """Quality beyond what is enough earns nothing, which puts the best plan at the curve's knee."""
        needed_db = min(forecast.quality_db(plan), enough_db + CLEARLY_DB)
        return needed_db - penalty_db(plan) - _GROWTH_DB * plan.bytes / max(present_bytes, 1)

    def expected_db(plan: Plan) -> float:
        return _expected_db(plan, conversion, forecast)

    def estimated(plan: Plan) -> EstimatedEffect:
        fix = replace(fix_of(plan, index), positions=positions)
        return _estimated(fix, plan, conversion, forecast, penalty_db(plan))

    if len(conversion.layers) > _MOST_LAYERS:
        fitting = [plan for plan in planner.global_plans if plan.bytes <= most_bytes]
    else:
        fitting = planner.within_size(most_bytes)
    free = reaching(present_db + WORTH_SHOWING_DB, fitting)
    if any(not x.float_share for x in reaching(enough_db, free)):
        free = [x for x in free if not x.float_share]
    worthwhile = (x for x in free if forecast.quality_db(x) - x.penalty_db > present_db)
    free = sorted(worthwhile, key=merit_db, reverse=True)[:_CHOICES]
    reached_db = forecast.quality_db(free[0]) if free else present_db
    larger = [x for x in planner.global_plans if x.bytes > most_bytes] if reached_db < enough_db else []
    larger = sorted(reaching(reached_db + CLEARLY_DB, larger), key=merit_for_its_size_db, reverse=True)
    repaired: dict[Fix, tuple[EstimatedEffect, float]] = {
        fix_of(plan, index): (estimated(variant), expected_db(variant) - expected_db(plan))
        for plan in (*free, Plan(bytes=present_bytes))
        for variant in forecast.repairs.variants(plan)[:1]
    }
    return ModelFixes(tuple(map(estimated, free)), tuple(map(estimated, larger[:_CHOICES])), repaired)


def fixes_by_size(report: Report, index: int) -> list[EstimatedEffect]:
    """The planner's curve: the least loss at each size, from the smallest model up."""
    conversion = report.conversions[index]
    loss = conversion.output.loss
    forecast, plans = Forecast(conversion, loss), []
    for may_shrink in (True, False):  # As in `qdqlint fix`, weights lose bits only to make the model smaller.
        planner = planner_for(report, index, loss, Freedom(may_shrink))
        found = planner.global_plans if len(conversion.layers) > _MOST_LAYERS else planner.curve()
        plans += [plan for plan in found if (plan.bytes < conversion.weight_bytes) == may_shrink]
    return [_estimated(fix_of(x, index), x, conversion, forecast) for x in front_of(plans) if not x.is_empty]


def _estimated(
    fix: SetConfig, plan: Plan, conversion: Conversion, forecast: Forecast, penalty_db: float = 0.0
) -> EstimatedEffect:
    gain_db = _expected_db(plan, conversion, forecast) - quality_db(conversion, conversion.output.loss)
    return EstimatedEffect(fix, 1 - noise_ratio(gain_db), plan.bytes - conversion.weight_bytes, penalty_db)


def _expected_db(plan: Plan, conversion: Conversion, forecast: Forecast) -> float:
    """Half precision bounds it, unless layers go to float, which gives the float model's very values."""
    loss, noise = conversion.output.loss, conversion.precision_noise
    forecast_db, present_db = forecast.quality_db(plan), quality_db(conversion, loss)
    if not noise or plan.float_share or forecast_db <= present_db:
        return forecast_db
    return max(present_db, sqnr_db(1, noise_ratio(forecast_db) + noise_ratio(noise.quality_db(loss))))
