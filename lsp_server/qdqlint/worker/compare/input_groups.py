"""Finds the sibling linear layers that read one tensor, such as the projections of an attention."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Call
from qdqlint.worker.compare.statistics import sampled

_COMPARED_VALUES = 64


class InputGroups:
    """Flows hand out copies of a layer's input, so a tensor is known by some of its values."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self.unseen = {index for index, layer in enumerate(layers) if layer.op == "linear"}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)

    def add(self, call: Call) -> None:
        if call.layer not in self.unseen or not call.inputs or call.inputs[0].is_nested:
            return
        self.unseen.remove(call.layer)
        value, parent = call.inputs[0].detach(), self._layers[call.layer].fqn.rpartition(".")[0]
        some = sampled(value.flatten(), value.numel() // _COMPARED_VALUES + 1)
        values = torch.cat([some, value.sum()[None]]).tolist()
        if any(values):
            self._readers[parent, value.shape, tuple(values)].append(call.layer)

    def by_layer(self) -> dict[int, str]:
        groups = (group for group in self._readers.values() if len(group) > 1)
        return {index: self._layers[min(group)].fqn for group in groups for index in group}
