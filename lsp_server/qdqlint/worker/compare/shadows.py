"""Tries every candidate of every layer at once, in one calibration pass and one comparison pass."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.report import Candidate, Layer, Output
from qdqlint.report.layer import FLOAT
from qdqlint.report.output import Loss
from qdqlint.report.shares import impact_shares
from qdqlint.worker.compare.candidate_sums import CandidateSums, Figures, LayerErrors, Part
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.format_scores import FormatScores
from qdqlint.worker.compare.ladders import METRICS
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Shadow, Shadows
from qdqlint.worker.compare.probes import Probes, probes_for
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import float_pass, tracked
from qdqlint.worker.compare.transfers import Computation, TransferQueue

UserLoss = Callable[[Tensor, Tensor], "Tensor | float"]
_Probed = Sequence[tuple[Loss, Probes, Tensor]]
"""The gradients at one call's output, each with the probes that it comes from."""

_FEWER_PROBES = 4
"""Candidates share their probes with the config that they are compared with, so fewer will do."""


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


class _BackwardError(Exception):
    """The model has no backward pass. An error in our own use of the gradients is not one of these."""


def _backward_passes(
    probes: Mapping[Loss, Probes], edges: Sequence[GradientEdge | None]
) -> Iterator[tuple[Loss, Probes, list[Tensor | None]]]:
    try:
        for remaining, (loss, each) in enumerate(probes.items(), 1 - len(probes)):
            for found in each.gradients(edges, keeps_graph=bool(remaining)):
                yield loss, each, found
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _BackwardError from error


class ShadowRun:
    """Measures each shadow's local error, and estimates the model's output with it in its layer's place.

    A run that `is_partial` gets only some of the batches, and runs no shadow that a format can stand for.
    `scores` may have some batches already.
    """

    def __init__(
        self,
        models: ModelPair,
        shadows: Shadows,
        loss: UserLoss | None,
        is_partial: bool = False,
        scores: FormatScores | None = None,
    ) -> None:
        self._models = models
        self._shadows = shadows
        self._loss = loss
        self._is_partial = is_partial
        self._running = {index: self._to_run(index) for index in shadows.by_layer}
        self._transfers = TransferQueue()
        self._errors: dict[tuple[int, bool], LayerErrors] = defaultdict(LayerErrors)
        """By layer, and by whether plans are chosen on the batches."""
        self._scores = scores or FormatScores(models.layers, shadows.ladders)

    def _to_run(self, index: int) -> list[Shadow]:
        shadows, ladder = self._shadows.by_layer[index], self._shadows.ladders.get(index)
        if not (self._is_partial and ladder):
            return shadows
        rest = [each for each in shadows if not _twin(each.candidate, ladder.formats)]
        is_float_alone = all(each.candidate.key == FLOAT for each in rest)
        return [] if is_float_alone and not rounds_activations(self._models.layers[index]) else rest

    def needs(self, seed: int) -> bool:
        """Whether a pass over that batch has anything to add."""
        return seed not in self._scores.seeds or any(self._running.values())

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self._shadows.observe:
            hook = _CallHook(self._shadows.by_layer, self._shadows.observe)
            for seed, batch in enumerate(batches):
                float_pass(self._models, batch, seed, hook, gradients=False)

    def add_without_probes(self, batch: Batch, seed: int, plans: bool = True) -> None:
        """Keeps no activation, and estimates the output from local error alone."""
        add = partial(self._add_call, Tokens(self._models.signature, batch), seed, plans)
        float_pass(self._models, batch, seed, _CallHook(self._watched(), add), gradients=False)
        self._finish_batch(seed)

    def add(self, batch: Batch, seed: int, batch_count: int, plans: bool = True) -> None:
        """`plans` says whether plans are chosen on this batch."""
        calls: list[Call] = []
        hook = _CallHook(self._watched(), calls.append, edges=[])
        outputs = float_pass(self._models, batch, seed, hook, gradients=True)
        tokens = Tokens(self._models.signature, batch)
        probes = probes_for(outputs, tokens.logits_among(outputs), batch_count * _FEWER_PROBES, seed)
        gradients = []
        try:
            for loss, each, found in _backward_passes(probes, hook.edges or ()):
                if self._is_partial:
                    self._shrink(found, loss, calls, plans and seed not in self._scores.seeds)
                gradients.append((loss, each, found))
        except _BackwardError:
            gradients = []  # The main comparison met the same failure, and has said so.
        while calls:  # A call caches what it computes, so each is dropped once it has served.
            probed = [(loss, each, x) for loss, each, found in gradients if (x := found.pop(0)) is not None]
            self._add_call(tokens, seed, plans, calls.pop(0), probed)
        self._finish_batch(seed)

    @torch.no_grad()
    def _shrink(
        self, gradients: list[Tensor | None], loss: Loss, calls: Sequence[Call], scores: bool
    ) -> None:
        """The gradients of all probes would be a large model's peak of memory.

        Formats are scored at once. Shadows keep bfloat16, whose error is far below that of random probes.
        """
        for index, call in enumerate(calls):
            if (gradient := gradients[index]) is not None:
                if scores:
                    self._scores.add(call, {loss: [gradient]})
                if not self._running.get(call.layer):
                    gradients[index] = None
                elif gradient.dtype == torch.float32:
                    gradients[index] = gradient.bfloat16()

    def _watched(self) -> set[int]:
        return {*self._shadows.by_layer, *self._scores.inputs.unseen}

    def _finish_batch(self, seed: int) -> None:
        self._transfers.finish()
        self._scores.finish_batch(seed)

    def merge_ranks(self, ranks: RankGroup) -> None:
        self._scores.merge_ranks(ranks)
        by_rank, self._errors = ranks.gather(self._errors), defaultdict(LayerErrors)
        for errors in by_rank:
            for key, each in errors.items():
                self._errors[key] = LayerErrors.merged((self._errors[key], each))

    @torch.no_grad()
    def _add_call(self, tokens: Tokens, seed: int, plans: bool, call: Call, probed: _Probed = ()) -> None:
        self._scores.inputs.add(call)
        layer, ladder = self._models.layers[call.layer], self._shadows.ladders.get(call.layer)
        if plans and seed not in self._scores.seeds:
            metrics = METRICS[:1] if self._is_partial else METRICS  # `_shrink` has scored the others.
            self._scores.add(call, {x: [g for loss, _, g in probed if loss == x] for x in metrics})
        if not (shadows := self._running.get(call.layer)):
            return
        errors, reference = self._errors[call.layer, plans], tokens.real(call.output)

        def add_local(key: str | Part, output: Tensor) -> None:
            errors[key].local.add(reference, tokens.real(output), not layer.weight_bytes, self._transfers)

        def add_impact(key: str | Part, output: Tensor, base: Tensor) -> None:
            if probed and output is not base:
                error = (output.float() - base.float()).nan_to_num_(0, 0, 0)
                self._transfers.start(self._adding_impact(errors[key], probed, error))

        alone = call.alone() if call.alone else call.output
        add_local(Part.ALL, alone)
        add_impact(Part.ALL, alone, call.output)
        # What keeps the inputs as they are is judged, like the layer itself, without their error.
        base = call.output
        if probed and (ladder or not all(each.candidate.changes_activations for each in shadows)):
            base = _with_inherited_error(call)
            add_impact(Part.CHARGED, alone, base)
        if ladder and plans and call.rerun and rounds_activations(layer):
            rounded = call.rerun(call.inputs, ladder.weight.stored())
            add_local(Part.WEIGHT, rounded)
            add_impact(Part.WEIGHT, rounded, call.output)
            add_impact(Part.ACTIVATIONS, alone, rounded + (base - call.output))
        for shadow in shadows:
            output, key = shadow.run(call), shadow.candidate.key
            add_local(key, output)
            add_impact(key, output, call.output if shadow.candidate.changes_activations else base)
            if self._loss:
                errors[key].loss += float(self._loss(reference, tokens.real(output)))
                errors[key].losses += 1

    def _adding_impact(self, sums: CandidateSums, probed: _Probed, error: Tensor) -> Computation[None]:
        # Over many tokens or few samples, a sum varies too much unless it is squared channel by channel.
        are_few = self._is_partial and not self._shadows.observe
        projections = [x.project(g, error, -1 if loss == "kl" or are_few else None) for loss, x, g in probed]
        del error
        for (loss, probes, _), found in zip(probed, (yield projections), strict=True):
            sums.impact[loss] += energy(in_float64(found)) if are_few else probes.energy([found])

    @torch.no_grad()
    def attach(self, layers: Sequence[Layer], output: Output) -> tuple[Layer, ...]:
        """The layers with their candidates, their formats and their input groups filled in."""
        filled, shares = list(layers), impact_shares(layers, output, "squared-error")
        for index in self._shadows.by_layer:
            planned, others = self._errors[index, True], self._errors[index, False]
            errors = LayerErrors.merged((planned, others))
            figures, formats = Figures(layers[index], output, shares[index], errors, planned), []
            if ratios := self._scores.ratios(index):
                formats = figures.of_formats(self._scores.ladders[index].formats, ratios)
            candidates = tuple(self._candidates(index, figures, formats))
            filled[index] = dataclasses.replace(layers[index], candidates=candidates, formats=tuple(formats))
        for index, first in self._scores.input_groups.items():
            filled[index] = dataclasses.replace(filled[index], input_group=first)
        return tuple(filled)

    def _candidates(self, index: int, figures: Figures, formats: Sequence[Candidate]) -> Iterator[Candidate]:
        for candidate in (each.candidate for each in self._shadows.by_layer[index]):
            twin = _twin(candidate, formats)
            if candidate.key in figures.errors:
                found = figures.of_shadow(candidate)
                is_exact = not self._is_partial or candidate.key == FLOAT
                yield dataclasses.replace(found, ratios=(twin or found).ratios, local_is_exact=is_exact)
            elif not figures.layer.local:
                continue
            elif twin:
                yield figures.like(candidate, twin)
            elif candidate.key == FLOAT:
                yield figures.of_float(candidate)


def _twin(candidate: Candidate, formats: Iterable[Candidate]) -> Candidate | None:
    """The format that is the same config."""
    return next((each for each in formats if each.spelling and each.spelling == candidate.spelling), None)


def rounds_activations(layer: Layer) -> bool:
    return bool(layer.input_qparams or layer.output_qparams)


def _with_inherited_error(call: Call) -> Tensor:
    """The float layer's output, with only those inputs rounded that other layers are charged with."""
    rounders = [x.quantize if x and x.layer != call.layer else None for x in call.input_sites]
    if not (call.rerun and any(rounders)):
        return call.output
    return call.rerun([each(x) if each else x for each, x in zip(rounders, call.inputs, strict=True)], None)
