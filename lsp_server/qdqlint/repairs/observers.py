"""Calibrates a prepared model again, and runs it as it will be once converted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.batches import as_calls, copy_of_call

Observer = Any
"""An observer of torchao or of torch.ao, which share no base class."""
Rounder = Callable[[Tensor], Tensor]


def is_observer(module: object) -> bool:
    return isinstance(module, nn.Module) and hasattr(module, "calculate_qparams")


def observers_of(prepared: nn.Module) -> list[Observer]:
    return list(filter(is_observer, prepared.modules()))


def pin_observer(observer: Observer, scale: Tensor, zero_point: Tensor) -> None:
    """Makes it give exactly these, whatever it sees later. No range could: -8 is outside that of int4."""
    observer.forward = nn.Identity().forward
    observer.calculate_qparams = partial(tuple, (scale, zero_point))


def reset_observer(observer: Observer) -> None:
    """Makes it forget what it has seen, and what it was pinned to."""
    for name in ("forward", "calculate_qparams", "min_val", "max_val"):
        observer.__dict__.pop(name, None)
    if hasattr(observer, "min_val"):
        for name, start in (("min_val", torch.inf), ("max_val", -torch.inf)):
            bound = getattr(observer, name)
            setattr(observer, name, bound.new_empty(0) if bound.ndim else torch.full_like(bound, start))
    if hasattr(observer, "histogram"):
        observer.histogram = torch.zeros_like(observer.histogram)


@contextmanager
def observers_replaced(prepared: nn.Module, functions: Mapping[Observer, Rounder]) -> Iterator[None]:
    """Meanwhile each observer applies its function, or else passes its input on, and observes nothing.

    With no functions, the model is the float model.
    """
    replaced = [
        (each, vars(each).get("forward"), functions.get(each, _unchanged)) for each in observers_of(prepared)
    ]
    for observer, _, function in replaced:
        observer.forward = function
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for observer, before, function in replaced:
            if vars(observer).get("forward") is function:  # Otherwise it was pinned or reset meanwhile.
                del observer.forward
                if before:
                    observer.forward = before


def recalibrate(prepared: nn.Module, batches: Iterable[Any], observers: Iterable[Observer]) -> None:
    """Calibrates these observers from scratch. The others keep their ranges."""
    calls, observing = as_calls(batches), {}
    for observer in observers:
        reset_observer(observer)
        observing[observer] = observer.forward
    with observers_replaced(prepared, observing):
        for args, kwargs in map(copy_of_call, calls):
            prepared(*args, **kwargs)


def rounders_of(prepared: nn.Module) -> dict[Observer, Rounder]:
    """With these in `observers_replaced`, the model simulates the converted one."""
    return {observer: rounder_of(observer) for observer in observers_of(prepared)}


def rounder_of(observer: Observer) -> Rounder:
    """Quantizes and dequantizes as `convert` would have it, with the observer's present range."""
    if hasattr(observer, "block_size"):
        return partial(_round_blocks, observer)
    if observer.dtype == torch.float16:
        return lambda values: values.half().to(values.dtype)
    if observer.dtype.is_floating_point or observer.dtype in (torch.int32, torch.qint32):
        return _unchanged
    if getattr(observer, "is_dynamic", False):
        return partial(_round_dynamically, observer)
    if "Placeholder" in type(observer).__name__:
        return _unchanged
    return partial(round_as, observer, *observer.calculate_qparams())


def integer_range(observer: Observer) -> tuple[int, int]:
    if getattr(observer, "quant_min", None) is not None:
        return observer.quant_min, observer.quant_max
    name = str(getattr(observer, "target_dtype", None) or observer.dtype).lower()
    count = 2 ** int(name.rpartition("int")[2])
    return (0, count - 1) if "uint" in name else (-count // 2, count // 2 - 1)


def round_as(observer: Observer, scale: Tensor, zero_point: Tensor, values: Tensor) -> Tensor:
    shape = [1] * values.ndim
    if scale.numel() > 1:
        shape[observer.ch_axis] = -1
    scale, zero_point = (each.to(values.device).reshape(shape) for each in (scale, zero_point))
    steps = (values * (1 / scale)).round_().add_(zero_point).clamp_(*integer_range(observer))
    return steps.sub_(zero_point).mul_(scale).to(values.dtype)


def _unchanged(values: Tensor) -> Tensor:
    return values


def _round_dynamically(observer: Observer, values: Tensor) -> Tensor:
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    quant_min, quant_max = integer_range(observer)
    is_symmetric = observer.qscheme == torch.per_tensor_symmetric
    width = 2 * torch.maximum(-low, high) if is_symmetric else high - low
    scale = (width / (quant_max - quant_min)).clamp(min=float(observer.eps))
    middle = torch.tensor((quant_min + quant_max + 1) // 2)
    return round_as(observer, scale, middle if is_symmetric else quant_min - (low / scale).round(), values)


def _round_blocks(observer: Observer, values: Tensor) -> Tensor:
    ops, blocks = torch.ops.torchao, observer.block_size
    integers = observer.target_dtype, observer.quant_min, observer.quant_max
    if getattr(observer, "is_dynamic", False):
        qparams = ops.choose_qparams_affine(
            values, observer.mapping_type.name, blocks, *integers, observer.eps
        )
    else:
        qparams = observer.calculate_qparams()
    quantized = ops.quantize_affine(values, blocks, *qparams, *integers)
    rounded: Tensor = ops.dequantize_affine(quantized, blocks, *qparams, *integers, output_dtype=values.dtype)
    return rounded
