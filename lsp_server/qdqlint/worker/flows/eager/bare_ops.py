"""Finds ops between modules that lose values. No observer sees their result, so it keeps an input's scale."""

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
_COARSE_DB = 15.0


class BareOpWatcher(TorchFunctionMode):
    """Repeats each op on quantized tensors in float, and follows the results that it harmed."""

    def __init__(self, current_line: Callable[[], Location | None]) -> None:
        super().__init__()
        self._current_line = current_line
        self._harmed = WeakIdKeyDictionary()
        self.needed_scales: set[float] = set()
        """Those of the tensors that some op could not take in float."""

    def harm_to(self, value: Any) -> BareOp | None:
        """The op that harmed this tensor, or one that it was made from without a new scale."""
        return self._harmed.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = Batch(tuple(args), kwargs or {})
        output = func(*arguments.args, **arguments.kwargs)
        results = _quantized_in(output)
        if not results or not (operands := _quantized_in((arguments.args, arguments.kwargs))):
            return output
        for result in results:
            alike = (each for each in operands if _range(each) == _range(result))
            if op := next(filter(None, map(self.harm_to, alike)), None):
                self._harmed[result] = op
        is_new = results[0] is output and all(output is not each for each in operands)
        has_values = "empty" not in func.__name__  # Else it is whatever the memory held.
        if (is_new or len(operands) > 1) and has_values and not _is_inside_a_kernel():
            exact = _in_float(func, arguments) if is_new else None
            if exact is None or len(operands) > 1:
                self.needed_scales |= {each.q_scale() for each in operands}
            if exact is not None and ((clips := _clips(exact, output)) or _coarsens(operands, output)):
                self._harmed[output] = BareOp(func.__name__, self._current_line(), clips=clips)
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


def _in_float(func: Any, arguments: Batch) -> Any:
    """None for an op that exists only for quantized tensors."""
    floats = arguments.mapped(as_float)
    try:
        return func(*floats.args, **floats.kwargs)
    except RuntimeError:
        return None


def _clips(exact: Tensor, output: Tensor) -> bool:
    excess = energy(exact.clamp(*_range(output)) - exact)
    return excess > 0 and sqnr_db(energy(exact), excess) < _HARMLESS_DB


def _coarsens(operands: list[Tensor], output: Tensor) -> bool:
    """Whether it joins tensors, and rounds the values of one again in far larger steps."""

    def is_lost(values: Tensor) -> bool:
        rounded = (values / output.q_scale()).round() * output.q_scale()
        return bool(values.any()) and sqnr_db(energy(values), energy(rounded - values)) < _COARSE_DB

    is_a_join = len(operands) > 1 and output.numel() == sum(each.numel() for each in operands)
    return is_a_join and any(is_lost(each.dequantize()) for each in operands)
