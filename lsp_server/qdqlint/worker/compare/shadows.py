"""Tries every candidate of every layer at once, in one calibration pass and one comparison pass."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.report import Candidate, Layer, Output
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.losses import Losses
from qdqlint.report.output import Loss
from qdqlint.report.shares import impact_shares
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Shadow, Shadows
from qdqlint.worker.compare.probes import Probes, probes_for
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import float_pass, tracked
from qdqlint.worker.compare.transfers import Computation, TransferQueue

UserLoss = Callable[[Tensor, Tensor], "Tensor | float"]
_Probed = Sequence[tuple[Loss, Probes, Tensor]]
"""The gradients at one call's output, each with the probes that it comes from."""

_SMALL = 0.03
_FEWER_PROBES = 4
"""Candidates share their probes with the config that they are compared with, so fewer will do."""


@dataclasses.dataclass
class _CandidateSums:
    local: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    impact: dict[Loss, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """At the model's output, as the probes estimate it."""
    loss: float = 0.0
    losses: int = 0

    def adding_impact(self, probed: _Probed, error: Tensor) -> Computation[None]:
        # A sum over many tokens varies too much between probes, unless it is squared channel by channel.
        projections = [
            x.project(gradient, error, -1 if loss == "kl" else None) for loss, x, gradient in probed
        ]
        del error
        for (loss, probes, _), projection in zip(probed, (yield projections), strict=True):
            self.impact[loss] += probes.energy([projection])

    def merge(self, other: _CandidateSums) -> None:
        self.local.merge(other.local)
        for loss, impact in other.impact.items():
            self.impact[loss] += impact
        self.loss += other.loss
        self.losses += other.losses


@dataclasses.dataclass(frozen=True)
class _CallHook(PassHook):
    """Shows each call of some layers to a function."""

    layers: Container[int]
    receive: Callable[[Call], None]
    edges: list[GradientEdge | None] | None = None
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

    def __init__(self, models: ModelPair, shadows: Shadows, loss: UserLoss | None) -> None:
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
        tokens = Tokens(self._models.signature, batch)
        hook = _CallHook(self._shadows.by_layer, partial(self._add_call, tokens))
        float_pass(self._models, batch, seed, hook, gradients=False)
        self._transfers.finish()

    def add(self, batch: Batch, seed: int, batch_count: int) -> None:
        calls: list[Call] = []
        hook = _CallHook(self._shadows.by_layer, calls.append, edges=[])
        outputs = float_pass(self._models, batch, seed, hook, gradients=True)
        tokens = Tokens(self._models.signature, batch)
        probes = probes_for(outputs, tokens.logits_among(outputs), batch_count * _FEWER_PROBES, seed)
        try:
            gradients = [
                (loss, each, found)
                for remaining, (loss, each) in enumerate(probes.items(), 1 - len(probes))
                for found in each.gradients(hook.edges or (), keeps_graph=bool(remaining))
            ]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            gradients = []  # The main comparison met the same failure, and has said so.
        for index, call in enumerate(calls):
            probed = [(loss, each, x) for loss, each, found in gradients if (x := found[index]) is not None]
            self._add_call(tokens, call, probed)
        self._transfers.finish()

    def merge_ranks(self, ranks: RankGroup) -> None:
        by_rank, self._sums = ranks.gather(self._sums), defaultdict(_CandidateSums)
        for found in by_rank:
            for key, sums in found.items():
                self._sums[key].merge(sums)

    @torch.no_grad()
    def _add_call(self, tokens: Tokens, call: Call, probed: _Probed = ()) -> None:
        def add(key: str | None, output: Tensor) -> None:
            sums, real = self._sums[call.layer, key], tokens.real(output)
            sums.local.add(reference, real, may_hold_masks, self._transfers)
            if self._loss and key:
                sums.loss += float(self._loss(reference, real))
                sums.losses += 1
            if probed and output is not call.output:
                error = (output.float() - call.output.float()).nan_to_num_(0, 0, 0)
                self._transfers.start(sums.adding_impact(probed, error))

        reference = tokens.real(call.output)
        may_hold_masks = not self._models.layers[call.layer].weight_bytes
        add(None, call.alone() if call.alone else call.output)
        for shadow in self._shadows.by_layer[call.layer]:
            add(shadow.candidate.key, shadow.run(call))

    def attach(self, layers: Sequence[Layer], output: Output) -> tuple[Layer, ...]:
        """The layers with their candidates filled in."""
        filled, shares = list(layers), impact_shares(layers, output, "squared-error")
        for index, shadows in self._shadows.by_layer.items():
            measured = (each for each in shadows if (index, each.candidate.key) in self._sums)
            candidates = (
                self._candidate(index, layers[index], each, output, shares[index]) for each in measured
            )
            filled[index] = dataclasses.replace(layers[index], candidates=tuple(candidates))
        return tuple(filled)

    def _candidate(
        self, index: int, layer: Layer, shadow: Shadow, output: Output, squared_share: float | None
    ) -> Candidate:
        now, then = self._sums[index, None], self._sums[index, shadow.candidate.key]

        def ratio(loss: Loss) -> float | None:
            # Clipping that takes most of the signal is no small error, whatever a gradient makes of it.
            is_small = then.local.noise <= max(now.local.noise, _SMALL * then.local.signal)
            is_linear = now.impact[loss] > 0 and is_small
            before, after = (each.impact[loss] if is_linear else each.local.noise for each in (now, then))
            return after / before if before > 0 and math.isfinite(after) else None

        def estimate(loss: Loss, whole: float | None, share: float | None) -> float | None:
            """The layer's share of the loss changes by the ratio that the probes show."""
            if whole is None or share is None or (change := ratio(loss)) is None:
                return None
            return whole * max(1 - share * (1 - change), 1e-6)

        noise = None if output.sqnr_db is None else noise_ratio(output.sqnr_db)
        noise = estimate("squared-error", noise, squared_share)
        return dataclasses.replace(
            shadow.candidate,
            local_sqnr_db=sqnr_db(then.local.signal, then.local.noise),
            output_sqnr_db=None if noise is None else sqnr_db(1, noise),
            output_kl=estimate("kl", output.kl_divergence, layer.impact) if output.loss == "kl" else None,
            ratios=Losses(ratio("squared-error"), ratio("kl") if output.loss == "kl" else None),
            loss=then.loss / then.losses if then.losses else None,
        )
