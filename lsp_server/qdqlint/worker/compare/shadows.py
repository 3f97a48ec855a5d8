"""Tries every candidate of every layer at once, in one calibration pass and one comparison pass."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.report import Candidate, Layer, Output
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Shadow, Shadows
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass, tracked
from qdqlint.worker.compare.transfers import Computation, TransferQueue

Loss = Callable[[Tensor, Tensor], "Tensor | float"]

_SMALL = 0.03
_FEWER_PROBES = 4
"""Candidates share their probes with the config that they are compared with, so fewer will do."""


@dataclasses.dataclass
class _CandidateSums:
    local: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    impact: float = 0.0
    """The squared output error, as the probes estimate it."""
    loss: float = 0.0
    losses: int = 0

    def adding_impact(self, projections: Sequence[Tensor]) -> Computation[None]:
        self.impact += sum(in_float64(each).square().sum().item() for each in (yield projections))

    def merge(self, other: _CandidateSums) -> None:
        self.local.merge(other.local)
        self.impact += other.impact
        self.loss += other.loss
        self.losses += other.losses


@dataclasses.dataclass(frozen=True)
class _CallHook(PassHook):
    """Shows each call of some layers to a function."""

    layers: Container[int]
    receive: Callable[[Call], None]
    edges: list[GradientEdge] | None = None
    """If given, it collects the handle on the gradient of each call's output."""

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        if layer in self.layers:
            self.receive(describe())
            if self.edges is not None:
                output, edge = tracked(output)
                self.edges.append(edge)
        return output


class ShadowRun:
    """Measures each shadow's local error, and estimates the model's output with it in its layer's place."""

    def __init__(self, models: ModelPair, shadows: Shadows, loss: Loss | None) -> None:
        self._models = models
        self._shadows = shadows
        self._loss = loss
        self._transfers = TransferQueue()
        self._sums: dict[tuple[int, str | None], _CandidateSums] = defaultdict(_CandidateSums)
        """By layer and candidate; None is the layer as the script quantizes it."""

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self._shadows.observe:
            hook = _CallHook(self._shadows.by_layer, self._shadows.observe)
            for seed, batch in enumerate(batches):
                float_pass(self._models, batch, seed, hook, gradients=False)

    def add_without_probes(self, batch: Batch, seed: int) -> None:
        """Keeps no activation, and estimates the output from local error alone."""
        hook = _CallHook(self._shadows.by_layer, self._add_call)
        float_pass(self._models, batch, seed, hook, gradients=False)
        self._transfers.finish()

    def add(self, batch: Batch, seed: int, batch_count: int) -> None:
        calls: list[Call] = []
        hook = _CallHook(self._shadows.by_layer, calls.append, edges=[])
        outputs = float_pass(self._models, batch, seed, hook, gradients=True)
        probes, gradients = None, []
        if outputs and hook.edges:
            probes = Probes(outputs, batch_count * _FEWER_PROBES, seed)
            try:
                gradients = list(probes.gradients(hook.edges))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                probes = None  # The main comparison met the same failure, and has said so.
        for index, call in enumerate(calls):
            reaching = [found for probe in gradients if (found := probe[index]) is not None]
            self._add_call(call, probes, reaching)
        self._transfers.finish()

    def merge_ranks(self, ranks: RankGroup) -> None:
        by_rank, self._sums = ranks.gather(self._sums), defaultdict(_CandidateSums)
        for found in by_rank:
            for key, sums in found.items():
                self._sums[key].merge(sums)

    @torch.no_grad()
    def _add_call(self, call: Call, probes: Probes | None = None, gradients: Sequence[Tensor] = ()) -> None:
        def add(key: str | None, output: Tensor) -> None:
            sums = self._sums[call.layer, key]
            sums.local.add(call.output, output, may_hold_masks, self._transfers)
            if self._loss and key:
                sums.loss += float(self._loss(call.output, output))
                sums.losses += 1
            if probes and output is not call.output:
                error = (output.float() - call.output.float()).nan_to_num_(0, 0, 0)
                projections = [probes.project(gradient, error) for gradient in gradients]
                self._transfers.start(sums.adding_impact(projections))

        may_hold_masks = not self._models.layers[call.layer].weight_bytes
        add(None, call.alone() if call.alone else call.output)
        for shadow in self._shadows.by_layer[call.layer]:
            add(shadow.candidate.key, shadow.run(call))

    def attach(self, layers: Sequence[Layer], output: Output) -> tuple[Layer, ...]:
        """The layers with their candidates filled in."""
        filled = list(layers)
        for index, shadows in self._shadows.by_layer.items():
            measured = (each for each in shadows if (index, each.candidate.key) in self._sums)
            candidates = (self._candidate(index, layers[index], each, output.sqnr_db) for each in measured)
            filled[index] = dataclasses.replace(layers[index], candidates=tuple(candidates))
        return tuple(filled)

    def _candidate(self, index: int, layer: Layer, shadow: Shadow, output_sqnr_db: float | None) -> Candidate:
        now, then = self._sums[index, None], self._sums[index, shadow.candidate.key]
        estimate = None
        if output_sqnr_db is not None and layer.impact is not None:
            # The layer's share of the output error changes by the ratio that the probes show.
            # Clipping that takes most of the signal is no small error, whatever a gradient makes of it.
            is_small = then.local.noise <= max(now.local.noise, _SMALL * then.local.signal)
            is_linear = now.impact > 0 and is_small
            before, after = (now.impact, then.impact) if is_linear else (now.local.noise, then.local.noise)
            if before > 0 and math.isfinite(after):
                remaining = 1 - layer.impact * (1 - after / before)
                estimate = sqnr_db(1, noise_ratio(output_sqnr_db) * max(remaining, 1e-6))
        return dataclasses.replace(
            shadow.candidate,
            local_sqnr_db=sqnr_db(then.local.signal, then.local.noise),
            output_sqnr_db=estimate,
            loss=then.loss / then.losses if then.losses else None,
        )
