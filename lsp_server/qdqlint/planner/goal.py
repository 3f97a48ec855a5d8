"""What a fix must reach, and how far a result is from it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qdqlint.planner.forecast import quality_db
from qdqlint.planner.intervals import agreement_interval, kl_interval, sqnr_interval
from qdqlint.planner.planner import free_bytes
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.report import Conversion, Output
from qdqlint.report.figures import EXACT_DB, noise_ratio, sqnr_db
from qdqlint.report.output import Loss
from qdqlint.report.sample import Sample

_FEWEST_MISSES = 5
"""A count of agreeing predictions says little unless the target allows this many that do not."""
_METRIC_STEP_DB = 6.0
_LEAST_METRIC_STEP_DB = 1.0
_MOST_METRIC_STEP_DB = 15.0


def agreement(output: Output) -> float | None:
    return output.next_token_agreement if output.top1_agreement is None else output.top1_agreement


def held_back(conversion: Conversion) -> list[Sample]:
    return [each for each in conversion.samples if each.is_held_back]


@dataclass(frozen=True)
class Goal:
    """Targets for the output, and a limit to the size. With neither, the best model of the present size."""

    sqnr_db: float | None = None
    kl: float | None = None
    metric: float | None = None
    """For the user's own metric if there is one, and otherwise for top-1 agreement."""
    max_size: SizeLimit | None = None
    has_own_metric: bool = False
    maximizes_metric: bool = True
    allows_float: bool = False
    allows_repairs: bool = True
    unedited: Conversion | None = None
    """What a size is relative to, where the edit for an earlier model has changed this one."""

    @property
    def has_target(self) -> bool:
        return any(target is not None for target in (self.sqnr_db, self.kl, self.metric))

    @property
    def keeps_speed(self) -> bool:
        """`+0%` asks for accuracy at no cost, and slower arithmetic would be one."""
        return self.max_size == SizeLimit(0, "percent", is_change=True)

    def asks_to_spend(self, start: Conversion) -> bool:
        """Whether there is a target, or a size that is more than 1% larger."""
        return self.has_target or bool(self.max_size and self.most_bytes(start) > 1.01 * start.weight_bytes)

    def loss(self, conversion: Conversion) -> Loss:
        """What plans are chosen by."""
        is_by_sqnr = self.sqnr_db is not None and self.kl is None and self.metric is None
        return "squared-error" if is_by_sqnr else conversion.output.loss

    def most_bytes(self, start: Conversion) -> float:
        start = self.unedited or start
        if self.max_size:
            return self.max_size.bytes_for(start)
        return math.inf if self.has_target else free_bytes(start)

    def unmeasured(self, output: Output) -> str | None:
        """The figure that the goal needs and the output lacks."""
        if output.sqnr_db is None:
            return "output SQNR"
        if self.kl is not None and output.kl_divergence is None:
            return "KL divergence, since its output is not logits over a vocabulary"
        metric = output.quantized_metric if self.has_own_metric else agreement(output)
        return (
            "metric: name one in the `metric` setting" if self.metric is not None and metric is None else None
        )

    def is_met(self, result: Conversion, runs: Sequence[Conversion]) -> bool:
        """By the headline and by the held-back inputs. `runs` are all results so far, the start first."""
        return result.weight_bytes <= self.most_bytes(runs[0]) and self.shortfall_db(result, runs) <= 0

    def shortfall_db(self, result: Conversion, runs: Sequence[Conversion]) -> float:
        """By how much the loss must still fall. It is negative where the targets leave room."""
        if self.unmeasured(result.output):
            return 2 * EXACT_DB
        return max(self._shortfalls_db(result, runs), default=-math.inf)

    def has_too_few_predictions(self, result: Conversion) -> bool:
        """Whether a count cannot tell the target's agreement from its neighbours'."""
        if self.metric is None or self.has_own_metric or self.metric >= 1:
            return False
        count = sum(each.predictions for each in held_back(result) or result.samples)
        return count * (1 - self.metric) < _FEWEST_MISSES

    def expected_agreement(self, result: Conversion, runs: Sequence[Conversion]) -> float:
        """An estimate from all runs together, since disagreement grows with the amplitude of the error."""

        def amplitude(run: Conversion) -> float:
            return math.sqrt(noise_ratio(quality_db(run, run.output.loss)))

        samples = [(amplitude(run), each) for run in runs for each in run.samples]
        misses = sum(each.predictions - each.agreeing for _, each in samples)
        exposure = sum(size * each.predictions for size, each in samples)
        return max(0.0, 1 - (misses + 0.5) * amplitude(result) / exposure) if exposure else 0.0

    def _shortfalls_db(self, result: Conversion, runs: Sequence[Conversion]) -> Iterator[float]:
        output, unseen = result.output, held_back(result)
        if self.sqnr_db is not None:
            interval = sqnr_interval(unseen)
            yield self.sqnr_db - min(output.sqnr_db or 0.0, interval.value if interval else math.inf)
        if self.kl is not None:
            interval = kl_interval(unseen)
            yield sqnr_db(max(output.kl_divergence or 0.0, interval.value if interval else 0.0), self.kl)
        if self.metric is None:
            return
        if self.has_own_metric:
            assert output.quantized_metric is not None
            best = self.metric if output.float_metric is None else output.float_metric
            sign = 1 if self.maximizes_metric else -1
            deficit, allowed = sign * (best - output.quantized_metric), sign * (best - self.metric)
            yield _metric_shortfall_db(deficit, allowed, 10 if output.loss == "kl" else 20)
        elif self.has_too_few_predictions(result):
            yield _metric_shortfall_db(1 - self.expected_agreement(result, runs), 1 - self.metric, 20)
        else:
            interval = agreement_interval(unseen)
            counted = min(agreement(output) or 0.0, interval.value if interval else 1.0)
            yield _metric_shortfall_db(1 - counted, 1 - self.metric, 20)


def _metric_shortfall_db(deficit: float, allowed: float, db_per_decade: float) -> float:
    """A metric's distance from the float model's is taken to follow a power of the loss."""
    if not deficit <= allowed:
        step = db_per_decade * math.log10(deficit / allowed) if allowed > 0 else _METRIC_STEP_DB
        return max(_LEAST_METRIC_STEP_DB, min(_MOST_METRIC_STEP_DB, step))
    return max(-_METRIC_STEP_DB, db_per_decade * math.log10(deficit / allowed)) if deficit > 0 else 0.0
