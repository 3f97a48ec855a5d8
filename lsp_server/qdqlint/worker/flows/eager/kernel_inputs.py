"""Runs the quantized model to learn what nothing else tells: the scales of each module's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from qdqlint.report import Location, QParams
from qdqlint.report.layer import BareOp
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.failures import UserCodeError
from qdqlint.worker.compare.fake_quant import fake_quantize
from qdqlint.worker.compare.nesting import map_tensors
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, as_called
from qdqlint.worker.flows.eager.bare_ops import BareOpWatcher
from qdqlint.worker.flows.eager.mistakes import explain
from qdqlint.worker.flows.in_place.pair import calling_line
from qdqlint.worker.flows.in_place.state import ModelState
from qdqlint.worker.flows.model_copies import call_model
from qdqlint.worker.flows.native.kernels import float_form, has_static_output, kernel_input, takes_quantized
from qdqlint.worker.flows.native.layouts import is_channels_last, with_channels_last
from qdqlint.worker.flows.observers import dtype_name, over_whole_dtype, with_scales


class TensorScale(NamedTuple):
    """The scale, zero point and dtype of a tensor that is quantized per tensor."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    @staticmethod
    def of(value: Any) -> TensorScale | None:
        if isinstance(value, Tensor) and value.is_quantized and value.qscheme() == torch.per_tensor_affine:
            return TensorScale(value.q_scale(), value.q_zero_point(), value.dtype)
        return None

    @property
    def qparams(self) -> QParams:
        unscaled = over_whole_dtype(QParams(dtype_name(self.dtype)), self.dtype)
        return with_scales(unscaled, self.scale, self.zero_point)

    def round(self, value: Tensor) -> Tensor:
        bounds = torch.iinfo(self.dtype)
        return fake_quantize(value, self.scale, self.zero_point, bounds.min, bounds.max)


_ArgumentScales = tuple[TensorScale | None, ...]
"""One for each positional argument."""


@dataclass
class ModuleCalls:
    """What was seen of one quantized module's calls. The dicts are ordered sets."""

    inputs: dict[_ArgumentScales, None] = field(default_factory=dict)
    output: TensorScale | None = None
    method: str | None = None
    lines: dict[Location, None] = field(default_factory=dict)
    harmed: dict[TensorScale, BareOp] = field(default_factory=dict)
    """The scales of the inputs that an op between modules has clipped or coarsened."""
    gets_channels_last: bool = False


class CallRecorder:
    """Records the calls of a quantized model's modules, so that each can be run alone as it runs there."""

    def __init__(self, model: nn.Module, first: Batch | None) -> None:
        self.model = model
        self.wrong: set[nn.Module] = set()
        """The modules that should lose nothing, but gave other values than in float."""
        self._tried: set[bytes] = set()
        self.by_module: dict[nn.Module, ModuleCalls] = {}
        self._bare_ops = BareOpWatcher(partial(calling_line, CallRecorder.add))
        if first:
            self.add(first)

    def add(self, batch: Batch) -> None:
        if (key := content_key(batch)) in self._tried:
            return
        with contextlib.ExitStack() as hooks, torch.no_grad(), as_called(0, batch):
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(self._note, with_kwargs=True))
                if in_float := float_form(module):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._check, in_float)))
            is_static = any(map(has_static_output, self.model.modules()))
            watching = self._bare_ops if is_static else contextlib.nullcontext()
            try:
                with ModelState(self.model).restored(self.model.modules()), watching:
                    call_model(self.model, batch)
            except Exception as error:
                reason = explain(error) or f"{type(error).__name__}: {error}".partition("\n")[0]
                raise UserCodeError(f"The converted model cannot run: {reason}") from error
        self._tried.add(key)

    def _check(self, in_float: Callable[[Tensor], Any], module: nn.Module, args: tuple[Any, ...]) -> None:
        """Ahead of the call, which may change its input."""
        if len(args) == 1 and TensorScale.of(args[0]):
            copy = args[0].clone()
            got = module.forward(with_channels_last(copy) if is_channels_last(args[0]) else copy)
            if (scale := TensorScale.of(got)) and not _is_rounded(got, in_float(args[0].dequantize()), scale):
                self.wrong.add(module)

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls = self.by_module.setdefault(module, ModuleCalls(output=TensorScale.of(output)))
        calls.inputs[tuple(map(TensorScale.of, (*args, *kwargs.values())))] = None
        for value in (*args, *kwargs.values()):
            if (op := self._bare_ops.harm_to(value)) and (scale := TensorScale.of(value)):
                calls.harmed[scale] = op
        calls.gets_channels_last |= any(map(is_channels_last, args))
        calls.method = calls.method or kwargs.get("method")
        if line := calling_line(CallRecorder.add):
            calls.lines[line] = None

    def needing(self, scale: TensorScale) -> list[nn.Module] | None:
        """The modules that got a tensor of that scale, and take no float one. None if a bare op is such."""
        if scale.scale in self._bare_ops.needed_scales:
            return None
        given = (x for x, calls in self.by_module.items() if any(scale in each for each in calls.inputs))
        return [module for module in given if takes_quantized(module) or isinstance(module, quantized.ReLU6)]

    def run_alone(self, module: nn.Module, arguments: Batch) -> Any:
        """The real kernel, on float arguments that are quantized as the module gets them."""
        values = map_tensors(kernel_input, (*arguments.args, *arguments.kwargs.values()))

        def misfit(scales: _ArgumentScales) -> float:
            return sum(energy(scale.round(x) - x) for scale, x in zip(scales, values, strict=True) if scale)

        calls = self.by_module.get(module)
        known = [scales for scales in (calls.inputs if calls else ()) if len(scales) == len(values)]
        if not known:  # The quantized model took another branch here.
            known = [tuple(_own_scale(x) if takes_quantized(module) else None for x in values)]
        # A module that is called in several places gets another scale in each.
        scales = known[0] if len(known) == 1 else min(known, key=misfit)
        given = [
            torch.quantize_per_tensor(x, *scale) if scale and not x.is_quantized else x
            for scale, x in zip(scales, values, strict=True)
        ]
        if calls and calls.gets_channels_last:
            given = [with_channels_last(x) if TensorScale.of(x) else x for x in given]
        count = len(arguments.args)
        return module(*given[:count], **dict(zip(arguments.kwargs, given[count:], strict=True)))


def _is_rounded(got: Tensor, exact: Tensor, scale: TensorScale) -> bool:
    """Whether it is off by no more than a step, on average."""
    return energy(got.dequantize() - scale.round(exact)) <= got.numel() * scale.scale**2


def _own_scale(value: Any) -> TensorScale | None:
    if isinstance(value, Tensor) and value.is_floating_point():
        return TensorScale(*torch._choose_qparams_per_tensor(value), torch.quint8)
    return None
