"""Decides which estimates of impact are worth an exact run, and replaces them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from qdqlint.worker.compare.impact import ExactRun, Impact

MOST_EXACT_RUNS = 48
_TOP = 3
_WORTH_CONFIRMING = 0.2
_LISTED = 10
"""Spare runs go to the question of which layers are among this many worst."""
_BORDERLINE_FACTOR = 3.0
"""An estimate within this factor of the last listed one may be on the wrong side of it."""
_DOMINANT = 2.5
"""A batch with this many times the average part in an estimate mostly owes that to one clipped sample."""
_MOST_DOMINANT = 8
_PASSES_PER_LAYER = 0.15
"""The budget for probes and exact runs together. Brute force takes one pass per layer."""
_MOST_BORDERLINE = 16
"""Without this limit, ranking layers that are much alike takes time quadratic in the model's depth."""
_TRACE_PASSES = 2
_USELESS = 5.0
"""An estimate that its spot checks find off by this factor is replaced on every batch."""
_MISSED = 2.0
"""An exact run that is this many times its estimate shows that the error meets something far from linear."""
_NEARLY_MISSED = 1.5
_UNEXPLAINED = 4.0
"""The real error may be this many times the sum of the layers' before we distrust every estimate."""
_SEARCH_STEP = 8


class ExactRunPicker:
    """Spends a budget of exact runs on the layers whose estimates matter most, or are least sure.

    `costs` are those of each layer's exact run, in passes.
    """

    def __init__(
        self,
        impact: Impact,
        run_exactly: Callable[[Sequence[ExactRun]], Mapping[ExactRun, float]],
        costs: Sequence[float],
    ) -> None:
        self._impact = impact
        self._run_exactly = run_exactly
        self._costs = costs
        # In passes over the spot checks' batches, however many others there are.
        self._budget = _PASSES_PER_LAYER * len(impact.noisy) - _TRACE_PASSES - impact.probes
        self._checked = len(impact.spot_checks(0))

    def confirm(
        self, nonlinear: Sequence[int], alarming: Sequence[int], worst_first: Sequence[int], loss: float
    ) -> None:
        """`nonlinear` layers are always run, since a gradient says little about them.

        `alarming` ones are about to be reported. `loss` is that of the whole quantized model.
        """
        impact = self._impact
        worthwhile = _WORTH_CONFIRMING * impact.total_energy() if len(impact.noisy) > _TOP else 0.0
        largest = impact.ranked()[:_TOP]
        top = largest[:1] + [each for each in largest[1:] if impact.estimate(each) >= worthwhile]

        checked, whole = self._spot_checks([*top, *alarming]), self._without_estimates(nonlinear, worst_first)
        self._run([*checked, *whole, *self._dominant_batches()])
        self._run(
            self._spot_checks(self._before_misses(top, _MISSED)),
            wanted=[*self._before_misses(top, _NEARLY_MISSED), *largest, *self._borderline()],
        )
        useless = [
            each for each, factor in impact.corrections.items() if not 1 / _USELESS < factor < _USELESS
        ]
        self._run(run for layer in useless for run in impact.runs_of(layer))
        self._explain(worst_first, loss)

    def confirm_frugally(self, nonlinear: Sequence[int], worst_first: Sequence[int], loss: float) -> None:
        """Runs only the layers for which the estimates will not do."""
        self._run(self._without_estimates(nonlinear, worst_first))
        self._explain(worst_first, loss)

    def _without_estimates(self, nonlinear: Sequence[int], worst_first: Sequence[int]) -> list[ExactRun]:
        unmeasured = [layer for layer in worst_first if self._impact.energy(layer) is None]
        return self._all_batches([*nonlinear, *unmeasured])

    def _explain(self, worst_first: Sequence[int], loss: float) -> None:
        """Some of the error may take a path that has no gradient, beside one that has."""
        while not loss <= _UNEXPLAINED * self._impact.total_energy():
            if not self._run(self._all_batches(self._unconfirmed(worst_first)[:_SEARCH_STEP])):
                break

    def _run(self, needed: Iterable[ExactRun], wanted: Sequence[int] = ()) -> bool:
        """`wanted` layers are run as far as the budget goes. Returns whether anything was run."""
        done = self._impact.results.keys()
        pending = set(needed) - done
        self._budget -= 1 + self._cost(pending)  # One pass is the float reference.
        for layer in self._within_limit(wanted):
            more = set(self._impact.spot_checks(layer)) - pending - done
            if self._cost(more) <= self._budget:
                self._budget -= self._cost(more)
                pending |= more
        self._impact.add_results(self._run_exactly(sorted(pending)))
        return bool(pending)

    def _cost(self, runs: Iterable[ExactRun]) -> float:
        return sum(self._costs[layer] for layer, _ in sorted(runs)) / self._checked

    def _spot_checks(self, layers: Sequence[int]) -> list[ExactRun]:
        return [run for layer in self._within_limit(layers) for run in self._impact.spot_checks(layer)]

    def _all_batches(self, layers: Sequence[int]) -> list[ExactRun]:
        return [run for layer in self._within_limit(layers) for run in self._impact.runs_of(layer)]

    def _within_limit(self, layers: Sequence[int]) -> list[int]:
        return self._unconfirmed(layers)[: max(0, MOST_EXACT_RUNS - len(self._impact.corrections))]

    def _before_misses(self, layers: Sequence[int], factor: float) -> list[int]:
        """The layers just before underestimated ones. Their error takes the same nonlinear path."""
        impact = self._impact
        missed = [layer for layer in layers if (impact.energy(layer) or 0) > factor * impact.estimate(layer)]
        return [each for layer in missed for each in self._unconfirmed(range(layer))[-1:]]

    def _borderline(self) -> list[int]:
        """The layers that may or may not be among the worst, the closest call first."""
        sizes = {
            layer: math.log(energy)
            for layer in sorted(self._impact.noisy)
            if (energy := self._impact.energy(layer))
        }
        if len(sizes) <= _LISTED:
            return []
        limit = sum(sorted(sizes.values(), reverse=True)[_LISTED - 1 : _LISTED + 1]) / 2
        near = [layer for layer, size in sizes.items() if abs(size - limit) < math.log(_BORDERLINE_FACTOR)]
        return sorted(near, key=lambda layer: abs(sizes[layer] - limit))[:_MOST_BORDERLINE]

    def _dominant_batches(self) -> list[ExactRun]:
        """The batches that dominate a borderline estimate. A few probes say little about one sample."""
        found, impact = [], self._impact
        for layer in self._borderline():
            runs = sorted(impact.runs_of(layer))
            run = max(runs, key=impact.estimates.__getitem__)
            if impact.estimates[run] * len(runs) > _DOMINANT * impact.estimate(layer):
                found.append(run)
        return found[:_MOST_DOMINANT]

    def _unconfirmed(self, layers: Iterable[int]) -> list[int]:
        noisy, confirmed = self._impact.noisy, self._impact.corrections
        return [layer for layer in dict.fromkeys(layers) if layer in noisy and layer not in confirmed]
