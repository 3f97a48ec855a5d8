"""Exact runs that do not pay again for the part of the model before their layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qdqlint.worker.compare.model_pair import ModelPair, PassHook, Site
from qdqlint.worker.compare.tensors import Batch, Outputs
from qdqlint.worker.compare.trace import float_pass

_COSTLY = {
    *(f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)),
    *("convolution", "linear", "addmm", "mm", "bmm", "matmul", "max_pool2d", "gelu"),
}
"""None of these is random or returns a view, so a copy of its result can stand in for it."""


class ResumablePass(TorchFunctionMode):
    """The float pass over one batch, which is recorded so that exact runs can resume from it.

    Where its outputs are `known`, the float pass is not run, and each exact run starts from the beginning.
    """

    def __init__(self, models: ModelPair, batch: Batch, seed: int, known: Outputs | None = None) -> None:
        self._pass = partial(float_pass, models, batch, seed, gradients=False)
        self._recorded: list[tuple[Any, Tensor | None]] = []
        """Each call of a costly op, with its result where a copy can stand in for that."""
        self._replay: list[tuple[Any, Tensor | None]] | None = None
        """What the current exact run may still take from the recording, last first. None while recording."""
        with self:
            self.reference = known or self._pass(PassHook())

    def with_only(self, layer: int) -> Outputs:
        self._replay = self._recorded[::-1]
        with self:
            return self._pass(_SwitchOn(layer, self._replay.clear))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self._replay and _is_costly(function):
            recorded, result = self._replay.pop()
            if recorded is not function:
                self._replay.clear()
            elif result is not None:
                return result.clone()
        result = function(*args, **(kwargs or {}))
        if self._replay is None and _is_costly(function):
            is_fresh = type(result) is Tensor and "out" not in (kwargs or {})
            self._recorded.append((function, result.clone() if is_fresh else None))
        return result


@dataclass(frozen=True)
class _SwitchOn(PassHook):
    """Quantizes what is charged to one layer, and nothing else."""

    layer: int
    on_change: Callable[[], None]

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        if site.layer != self.layer:
            return value
        self.on_change()
        return quantized()


def _is_costly(function: Any) -> bool:
    return getattr(function, "__name__", "").partition(".")[0] in _COSTLY
