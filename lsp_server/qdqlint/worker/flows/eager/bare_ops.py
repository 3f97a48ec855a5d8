"""Finds ops between modules that clip. No observer sees their result, so it keeps the scale of an input."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qdqlint.report import Location
from qdqlint.report.figures import sqnr_db
from qdqlint.report.layer import BareOp
from qdqlint.worker.capture.usercode import stack
from qdqlint.worker.compare.nesting import named_tensors
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, as_float

_HARMLESS_DB = 30.0


class BareOpWatcher(TorchFunctionMode):
    """Repeats each op on quantized tensors in float, and follows the results that were clipped."""

    def __init__(self, current_line: Callable[[], Location | None]) -> None:
        super().__init__()
        self._current_line = current_line
        self._clipped = WeakIdKeyDictionary()

    def clipper_of(self, value: Any) -> BareOp | None:
        """The op that clipped this tensor, or one that it was made from without a new scale."""
        return self._clipped.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = Batch(tuple(args), kwargs or {})
        output = func(*arguments.args, **arguments.kwargs)
        results = _quantized_in(output)
        if not results or not (operands := _quantized_in((arguments.args, arguments.kwargs))):
            return output
        for result in results:
            alike = (each for each in operands if _range(each) == _range(result))
            if op := next(filter(None, map(self.clipper_of, alike)), None):
                self._clipped[result] = op
        is_new = results[0] is output and all(output is not each for each in operands)
        if is_new and not _is_inside_a_kernel() and _clips(func, arguments, output):
            self._clipped[output] = BareOp(func.__name__, self._current_line())
        return output


def _quantized_in(value: Any) -> list[Tensor]:
    tensors = (each for _, each in named_tensors(value, "") if each.is_quantized)
    return [each for each in tensors if each.qscheme() == torch.per_tensor_affine]


def _range(tensor: Tensor) -> tuple[float, float]:
    """Of the values that are only rounded."""
    bounds, scale, zero_point = torch.iinfo(tensor.dtype), tensor.q_scale(), tensor.q_zero_point()
    return (bounds.min - zero_point - 0.5) * scale, (bounds.max - zero_point + 0.5) * scale


def _is_inside_a_kernel() -> bool:
    callers = (str(frame.f_globals.get("__name__")) for frame in stack(sys._getframe()))
    inside_torch = takewhile(lambda name: name.startswith(("torch.", __name__)), callers)
    return any(name.startswith("torch.ao.") for name in inside_torch)


def _clips(func: Any, arguments: Batch, output: Tensor) -> bool:
    if "empty" in func.__name__:  # Its values are whatever the memory held.
        return False
    floats = arguments.mapped(as_float)
    try:
        exact = func(*floats.args, **floats.kwargs)
    except RuntimeError:  # An op that exists only for quantized tensors has nothing to differ from.
        return False
    excess = energy(exact.clamp(*_range(output)) - exact)
    return excess > 0 and sqnr_db(energy(exact), excess) < _HARMLESS_DB
