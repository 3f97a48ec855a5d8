"""What passes tell about the formats of the weights: their scores, and the layers that share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.report import Layer
from qdqlint.report.output import Loss
from qdqlint.worker.compare.input_groups import InputGroups
from qdqlint.worker.compare.ladders import LadderSums, Metric, reduced_for_scores
from qdqlint.worker.compare.model_pair import Call, Ladder, PassHook, Site
from qdqlint.worker.compare.probes import GradientListener
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.trace import tracked


class FormatScores:
    """The sums of all ladders. `seeds` names the batches that they have."""

    def __init__(self, layers: Sequence[Layer], ladders: Mapping[int, Ladder]) -> None:
        self.layers = layers
        self.ladders = ladders
        self.seeds: set[int] = set()
        self.inputs = InputGroups(layers)
        self.input_groups: dict[int, str] = {}
        self._sums: dict[int, LadderSums] = defaultdict(LadderSums)

    @torch.no_grad()
    def add(self, call: Call, gradients: Mapping[Metric, Sequence[Tensor]]) -> None:
        ladder = self.ladders.get(call.layer)
        if ladder and call.output.numel() and not call.output.is_nested:
            self._sums[call.layer].add(ladder, self.layers[call.layer], call, gradients)

    def finish_batch(self, seed: int) -> None:
        self.seeds.add(seed)
        self.input_groups = self.inputs.by_layer()

    def merge_ranks(self, ranks: RankGroup) -> None:
        own = {index: each.on_the_host() for index, each in self._sums.items()}
        self._sums = defaultdict(LadderSums)
        for by_layer, groups in ranks.gather((own, self.input_groups)):
            self.input_groups = self.input_groups | groups
            for index, sums in by_layer.items():
                self._sums[index].merge(sums)

    def ratios(self, index: int) -> list[dict[Metric, float]] | None:
        ladder = self.ladders.get(index)
        return self._sums[index].ratios(ladder) if ladder else None


class ScoringHook(PassHook):
    """Scores the formats in the pass of another hook, from the probes of that pass."""

    def __init__(self, scores: FormatScores, hook: PassHook) -> None:
        self._scores = scores
        self._hook = hook
        self._calls: list[Call] = []
        self._edges: list[GradientEdge | None] = []

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        return self._hook.noise(site, value, quantized)

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        output, scores = self._hook.call(layer, output, describe), self._scores
        if layer not in scores.ladders and layer not in scores.inputs.unseen:
            return output
        call = describe()
        scores.inputs.add(call)
        scores.add(call, {"local": ()})
        self._calls.append(reduced_for_scores(scores.layers[layer], call))
        output, edge = tracked(output)
        self._edges.append(edge)
        return output

    def listener(self, loss: Loss) -> GradientListener:
        return GradientListener(self._edges, partial(self._add_probe, loss))

    def _add_probe(self, loss: Loss, gradients: Sequence[Tensor | None]) -> None:
        for call, gradient in zip(self._calls, gradients, strict=True):
            if gradient is not None:
                self._scores.add(call, {loss: [gradient]})
