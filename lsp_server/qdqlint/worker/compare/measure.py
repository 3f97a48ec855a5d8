"""The comparison: batches go in one at a time, and layers with their figures come out."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor

from qdqlint.report import Layer, Output, WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.worker.compare.evidence import Ranges
from qdqlint.worker.compare.impact import MOST_EXACT_RUNS, Impact, Trial
from qdqlint.worker.compare.layer_sums import LayerSums
from qdqlint.worker.compare.outputs import OutputSums, positions_of, total_noise
from qdqlint.worker.compare.resuming import ExactRuns
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.subject import Site, Subject, Tap
from qdqlint.worker.compare.tensors import Batch, as_float, float_outputs, same_randomness
from qdqlint.worker.compare.trace import NoiseTrace, float_pass, trace_noise

_NONLINEAR_DB = 10.0
"""Below this local SQNR an error is no small perturbation, and a gradient says little about it."""
_MOST_NONLINEAR = 8
_MIXED_RANGES = 8.0
_BLAME_BATCHES = 2
_SMALL_OUTPUT = 1 << 16
_REPLAY_COST = 0.15
"""The part of a pass that an exact run takes even for the last layer."""

_Outputs = dict[str, Tensor]


class Measurement:
    """`planned` is about how many batches will come, which sets how many probes each one gets."""

    def __init__(self, subject: Subject, planned: int, per_layer: bool = True) -> None:
        self._subject = subject
        self._per_layer = per_layer
        self._outputs = OutputSums()
        self._sums = list(map(LayerSums, subject.layers))
        self._ranges: dict[Site, Ranges] = {}
        self._impact = Impact(subject.layers, max(1, planned))
        self._fan_in: dict[int, int] = {}
        self._wipes: dict[int, list[WipedSlices]] = defaultdict(list)
        self._unblamed: set[str] = set()
        self._batches = 0
        self._references: dict[int, _Outputs] = {}
        """The float outputs of each batch, where they are small enough to keep."""
        if per_layer:
            self._add_weights()

    @torch.no_grad()
    def _add_weights(self) -> None:
        for weight in self._subject.weights:
            value, stored = weight.value(), weight.stored()
            sums = self._sums[weight.site.layer]
            sums.weight.add(value, stored, may_hold_masks=False)
            self._fan_in[weight.site.layer] = _fan_in(value, weight.site)
            sums.sites[weight.site] = None
            self._ranges.setdefault(weight.site, Ranges(weight.site)).add(
                value, stored.float() - value.float()
            )

    def add(self, batch: Batch) -> None:
        trace, seed = NoiseTrace(), self._batches
        tap = trace if self._per_layer else Tap()
        reference = float_pass(self._subject, batch, seed, tap, gradients=self._per_layer)
        with torch.no_grad():
            self._add_quantized_pass(batch, trace, reference, seed)
            self._add_trace(trace)
        comparable = {name: reference[name] for name in reference if name not in self._outputs.mismatched}
        self._impact.add(trace.noises, comparable, seed)
        if sum(output.numel() for output in reference.values()) <= _SMALL_OUTPUT:
            self._references[seed] = {name: output.detach().clone() for name, output in reference.items()}
        self._batches += 1

    def _add_quantized_pass(self, batch: Batch, trace: NoiseTrace, reference: _Outputs, seed: int) -> None:
        expected: dict[int, deque[Tensor]] = defaultdict(deque)
        for call in trace.calls:
            expected[call.layer].append(call.output)

        def record(layer: int, output: Tensor) -> None:
            if expected[layer] and (value := expected[layer].popleft()).shape == output.shape:
                sums = self._sums[layer]
                sums.propagated.add(value, as_float(output), sums.may_hold_masks)

        with same_randomness(seed, batch):
            self._outputs.add(reference, float_outputs(self._subject.run_quantized(batch, record)))

    def _add_trace(self, trace: NoiseTrace) -> None:
        for call in trace.calls:
            self._sums[call.layer].add(call)
        for noise in trace.noises:
            sums = self._sums[noise.site.layer]
            sums.sites[noise.site] = None
            if noise.site.role == "weight":
                sums.weight_noise += energy(noise.error)
            elif noise.site.quantize:
                self._ranges.setdefault(noise.site, Ranges(noise.site)).add(noise.value, noise.error)

    def confirm(self, batches: Sequence[Batch]) -> None:
        """Runs the doubtful and the worst layers exactly. `batches` are those that were added, in order."""
        if not self._per_layer or not self._outputs.total.count:
            return
        worst_first = sorted(range(len(self._sums)), key=self._local_db)
        masked = sorted({site.layer for site, ranges in self._ranges.items() if ranges.is_masked})
        broken = [layer for layer in worst_first if self._local_db(layer) < _NONLINEAR_DB][:_MOST_NONLINEAR]
        run_exactly = partial(self._run_exactly, batches, total_noise)
        self._impact.confirm(
            run_exactly, broken + masked, worst_first, self._outputs.total.noise, self._costs()
        )
        self._wipes.clear()
        for wiped in self._outputs.wiped():
            if site := self._site_that_wipes(wiped, batches[:_BLAME_BATCHES], worst_first):
                self._wipes[self._layer_to_change(site)].append(wiped)
            else:
                self._unblamed.add(wiped.output)

    def _costs(self) -> list[float]:
        """Of each layer's exact run, in passes: it computes only that layer and those after it."""
        work = [sums.outputs * self._fan_in.get(index, 1) for index, sums in enumerate(self._sums)]
        total = max(1, sum(work))
        remaining = reversed(list(accumulate(reversed(work))))
        return [_REPLAY_COST + (1 - _REPLAY_COST) * each / total for each in remaining]

    def _local_db(self, layer: int) -> float:
        return sqnr_db(self._sums[layer].local.signal, self._sums[layer].local.noise)

    def _run_exactly(
        self, batches: Sequence[Batch], noise: Callable[[_Outputs, _Outputs], float], trials: Sequence[Trial]
    ) -> dict[Trial, float]:
        def comparable(outputs: _Outputs) -> _Outputs:
            return {name: outputs[name] for name in outputs if name not in self._outputs.mismatched}

        exact, costs = {}, self._costs()
        for seed in sorted({seed for _, seed in trials}):
            layers = [layer for layer, batch in trials if batch == seed]
            # Recording the float pass pays only if several runs resume from it.
            known = self._references.get(seed) if sum(1 - costs[layer] for layer in layers) < 1 else None
            runs = ExactRuns(self._subject, batches[seed], seed, known)
            for layer in layers:
                exact[layer, seed] = noise(comparable(runs.reference), comparable(runs.with_only(layer)))
        return exact

    def _site_that_wipes(
        self, wiped: WipedSlices, batches: Sequence[Batch], worst_first: Sequence[int]
    ) -> Site | None:
        """Probes the lost slices alone, or where no gradient leaves them, runs the layers one by one."""
        name, impact = wiped.output, Impact(self._subject.layers, len(batches))
        for seed, batch in enumerate(batches):
            trace, outputs = trace_noise(self._subject, batch, seed)
            impact.add(trace.noises, {name: outputs[name]}, seed, {name: positions_of(wiped, outputs[name])})
        if any(impact.by_site.values()):
            return max(impact.by_site, key=impact.by_site.__getitem__)

        def noise_there(reference: _Outputs, other: _Outputs) -> float:
            return energy((other[name] - reference[name])[positions_of(wiped, reference[name])].float())

        exact: dict[int, float] = defaultdict(float)
        trials = list(product(worst_first[:MOST_EXACT_RUNS], range(len(batches))))
        for (suspect, _), noise in self._run_exactly(batches, noise_there, trials).items():
            exact[suspect] += noise
        layer = max(exact, key=exact.__getitem__, default=None)
        if layer is None or not exact[layer]:
            return None
        sums = self._sums[layer]
        return sums.output_site or next(site for site in sums.sites if site.layer == layer)

    def _layer_to_change(self, site: Site) -> int:
        # Where a cat makes small and large values share an observer, the cat is what to change.
        joins = (
            index
            for index, sums in enumerate(self._sums)
            if self._subject.layers[index].fqn in site.shared_with
            and sums.input_peaks
            and max(sums.input_peaks) > _MIXED_RANGES * min(sums.input_peaks)
        )
        return next(joins, site.layer)

    def output(self) -> Output:
        return dataclasses.replace(self._outputs.output(), wiped=tuple(self._outputs.wiped()))

    def layers(self) -> tuple[Layer, ...]:
        described = self._subject.layers
        signal = self._outputs.total.signal
        judged = self._per_layer and self._outputs.total.count > 0
        shares = self._impact.shares(len(described))

        def measured(index: int, layer: Layer, sums: LayerSums) -> Layer:
            alone = self._impact.energy(index) if judged else None
            return dataclasses.replace(
                layer,
                local=sums.local.error(),
                propagated=sums.propagated.error(),
                weight=sums.weight.error(),
                impact=shares[index] if judged else None,
                alone_sqnr_db=None if alone is None else sqnr_db(signal, alone),
                alone_is_exact=self._impact.is_exact(index),
                wipes=tuple(self._wipes.get(index, ())),
                evidence=sums.evidence(index, described, self._ranges, self._impact.by_site),
                input_peaks=tuple(sums.input_peaks),
                macs=sums.outputs * self._fan_in.get(index, 0),
            )

        return tuple(map(measured, range(len(described)), described, self._sums))

    def notes(self) -> list[str]:
        outputs = self._outputs
        notes = [
            f"{name} differs in shape between the models, and is left out." for name in outputs.mismatched
        ]
        notes += [f"Masked and non-finite values of {name} are left out." for name in outputs.masked]
        if self._batches and not outputs.total.count:
            notes.append("The model has no floating-point output to compare, so impact is not measured.")
        elif blind := sum(self._impact.energy(index) is None for index in range(len(self._sums))):
            notes.append(f"No gradient reaches {blind} layers, so their impact is not measured.")
        if reason := self._impact.failure:
            notes.append(f"Impact comes from exact runs alone, since the backward pass failed: {reason}")
        notes += [f"Part of {name} is wiped out, but by no single layer." for name in self._unblamed]
        return sorted(notes)


def _fan_in(weight: Tensor, site: Site) -> int:
    return math.prod(weight.shape) // weight.shape[site.channel_dim] if weight.dim() else 1
