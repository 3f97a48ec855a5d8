"""Runs a small model once for each format of each layer, to see how their errors combine.

The errors of a few layers are far from independent, so that the sum of their losses picks the wrong plan.
With many layers it evens out, which is also where these passes would take too long.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from qdqlint.report import Layer
from qdqlint.report.cross_terms import CrossTerms
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.ladders import roundings
from qdqlint.worker.compare.model_pair import Call, Ladder, ModelPair, PassHook
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass

_MOST_MOVES = 256
_MOST_LAYER_CALLS = 8000
_MOST_MACS = 2e10
_MOST_VALUES = 1 << 16
"""Of each batch's output."""


@dataclass(frozen=True)
class _OtherWeight(PassHook):
    layer: int
    weight: Tensor

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        call = describe() if layer == self.layer else None
        return call.rerun(call.inputs, self.weight) if call and call.rerun else output


@torch.no_grad()
def cross_terms(
    models: ModelPair,
    layers: Sequence[Layer],
    ladders: Mapping[int, Ladder],
    batches: Mapping[int, Callable[[], Batch]],
) -> CrossTerms | None:
    """None unless the model is small, and rounds only weights that have ladders. `batches` are by seed."""
    quantized = [index for index, layer in enumerate(layers) if layer.quantized]
    if len(quantized) < 2 or not all(
        index in ladders and _is_weight_only(layers[index]) for index in quantized
    ):
        return None
    moves = [(layers[i].fqn, key) for i in quantized for key in (None, *(x.key for x in ladders[i].formats))]
    most_batches = _MOST_LAYER_CALLS // (len(moves) * len(layers))
    if len(moves) > _MOST_MOVES or not most_batches or len(moves) * sum(x.macs for x in layers) > _MOST_MACS:
        return None
    chosen = [(seed, load()) for seed, load in list(batches.items())[:most_batches]]

    def outputs(hook: PassHook) -> Tensor:
        found = (float_pass(models, batch, seed, hook, gradients=False).values() for seed, batch in chosen)
        parts = [each.flatten()[:: each.numel() // _MOST_VALUES + 1] for each in chain.from_iterable(found)]
        return torch.cat([part.float() for part in parts]) if parts else torch.zeros(0, device="cpu")

    reference = outputs(PassHook())
    results = [outputs(_OtherWeight(index, each)) for index in quantized for each in _weights(ladders[index])]
    if any(each.shape != reference.shape for each in results):
        return None
    errors = in_float64(torch.stack(results).sub_(reference).nan_to_num_(0, 0, 0).cpu())
    products = (errors @ errors.T).tolist()
    return CrossTerms(tuple(moves), tuple(tuple(row[: index + 1]) for index, row in enumerate(products)))


def _is_weight_only(layer: Layer) -> bool:
    return layer.op == "linear" and not (layer.input_qparams or layer.output_qparams)


def _weights(ladder: Ladder) -> Iterator[Tensor]:
    value = ladder.weight.value()
    yield ladder.weight.stored()
    grids = (each.weight for each in ladder.formats if each.weight)
    yield from (each.to(value.dtype) for each in roundings(value.float(), grids, ladder.least_scale))
