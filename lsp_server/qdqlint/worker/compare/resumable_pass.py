"""Exact runs that do not pay again for the part of the model before their layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qdqlint.worker.compare.model_pair import ModelPair, PassHook, Site
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass

_COSTLY = {
    *(f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)),
    *("convolution", "linear", "addmm", "mm", "bmm", "matmul", "max_pool2d", "gelu"),
}
"""None of these is random or returns a view, so a copy of its result can stand in for it."""


class ResumablePass:
    """The float pass over one batch, which is recorded so that exact runs can resume from it.

    Where its outputs are `known`, the float pass is not run, and each exact run starts from the beginning.
    """

    def __init__(
        self, models: ModelPair, batch: Batch, seed: int, known: dict[str, Tensor] | None = None
    ) -> None:
        self._pass = partial(float_pass, models, batch, seed, gradients=False)
        self._recording = _Recording()
        with self._recording:
            self.reference = known or self._pass(PassHook())

    def with_only(self, layer: int) -> dict[str, Tensor]:
        with _Replay(self._recording.results) as replay:
            return self._pass(_SwitchOn(layer, replay.stop))


class _SwitchOn(PassHook):
    """Quantizes what is charged to one layer, and nothing else."""

    def __init__(self, layer: int, on_first_change: Callable[[], None]) -> None:
        self._layer = layer
        self._on_first_change = on_first_change

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        if site.layer != self._layer:
            return value
        self._on_first_change()
        return quantized()


def _is_costly(function: Any) -> bool:
    return getattr(function, "__name__", "").partition(".")[0] in _COSTLY


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        self.results: list[tuple[Any, Tensor | None]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if _is_costly(function):
            is_fresh = type(result) is Tensor and "out" not in (kwargs or {})
            self.results.append((function, result.clone() if is_fresh else None))
        return result


class _Replay(TorchFunctionMode):
    """Answers the costly ops from a recording of the same pass, until it is stopped."""

    def __init__(self, results: Sequence[tuple[Any, Tensor | None]]) -> None:
        self._pending = list(reversed(results))

    def stop(self) -> None:
        self._pending.clear()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self._pending and _is_costly(function):
            recorded, result = self._pending.pop()
            if recorded is not function:
                self.stop()
            elif result is not None:
                return result.clone()
        return function(*args, **(kwargs or {}))
