"""Finds the layer that is the first to put out NaN or inf."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qdqlint.report import Conversion, Error, Layer
from qdqlint.report.layer import NonFinite
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook
from qdqlint.worker.compare.tensors import Batch, as_called, as_float, torch_name
from qdqlint.worker.compare.trace import float_pass


def with_non_finite(
    conversion: Conversion, models: ModelPair, batches: Sequence[Batch]
) -> tuple[Layer, ...] | None:
    """The layers with the first such output marked, or None if there is none."""
    output, layers = conversion.output, list(conversion.layers)
    if not (output.is_void or any(map(_is_non_finite, (output.total, *(x.propagated for x in layers))))):
        return None
    found = (_first_in(models, batch, seed, output.is_void) for seed, batch in enumerate(batches))
    if not (first := min(filter(None, found), key=lambda each: each.position, default=None)):
        return None
    layers[first.layer] = dataclasses.replace(layers[first.layer], non_finite=first.values)
    if not _is_non_finite(output.total):
        return tuple(layers)
    # Beside an error that is not finite, no other counts.
    sources = {first.layer, *(index for index, each in enumerate(layers) if _is_non_finite(each.local))}
    return tuple(dataclasses.replace(x, impact=(i in sources) / len(sources)) for i, x in enumerate(layers))


def _is_non_finite(error: Error | None) -> bool:
    return error is not None and error.is_non_finite


@dataclasses.dataclass(frozen=True)
class _Appearance:
    position: int
    """Among the calls of layers in a pass."""
    layer: int
    values: NonFinite


class _FirstNonFinite(PassHook):
    """Watches a float pass and then a quantized one. What the float model has too is a mask, or no news."""

    def __init__(self, models: ModelPair) -> None:
        self.in_float: _Appearance | None = None
        self.in_quantized: _Appearance | None = None
        self._layers = models.layers
        self._expected: dict[int, deque[tuple[int, int, float]]] = defaultdict(deque)
        """For each call, its position, its count of non-finite values, and the peak of the others."""
        self._calls = 0

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        self._calls += 1
        count, magnitudes = _count(output), output.nan_to_num(0, 0, 0).abs()
        self._expected[layer].append((self._calls, count, magnitudes.max().item() if output.numel() else 0.0))
        is_mask = not self._layers[layer].weight_bytes and count == int(output.isneginf().sum())
        if count and not is_mask and not self.in_float:
            self.in_float = _Appearance(self._calls, layer, _described(output, None))
        return output

    def quantized_call(self, layer: int, output: Tensor) -> None:
        if self._expected[layer] and not self.in_quantized:
            position, count, peak = self._expected[layer].popleft()
            if _count(output := as_float(output)) > count:
                self.in_quantized = _Appearance(position, layer, _described(output, peak))


def _first_in(models: ModelPair, batch: Batch, seed: int, is_void: bool) -> _Appearance | None:
    hook = _FirstNonFinite(models)
    float_pass(models, batch, seed, hook, gradients=False)
    if is_void:
        has_bad_input = any(_count(x) > int(x.float().isneginf().sum()) for x in batch.values)
        return None if has_bad_input else hook.in_float
    with torch.no_grad(), as_called(seed, batch):
        models.run_quantized(batch, hook.quantized_call)
    return hook.in_quantized


def _count(values: Tensor) -> int:
    return values.numel() - int(values.isfinite().sum())


def _described(values: Tensor, float_peak: float | None) -> NonFinite:
    fraction, dtype = _count(values) / values.numel(), torch_name(values.dtype)
    return NonFinite("inf" if values.isinf().any() else "NaN", fraction, dtype, float_peak)
