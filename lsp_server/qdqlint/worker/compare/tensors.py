"""Tensors inside nested inputs and outputs."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
"""A tensor for each floating-point output of the model, by names such as `output[0]`."""

SEED_OFFSET = 0x51D3_0000
"""Keeps our seeds from the small ones of scripts: a probe must not repeat the draws that made a weight."""


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    random_state: Tensor | None = None
    """The CPU generator's at the time of the script's call: what a random op drew then is an input too."""

    @staticmethod
    def of(item: Any) -> Batch:
        """A tuple is the positional arguments, a mapping the keyword ones, anything else the only one."""
        if isinstance(item, Mapping):
            return Batch((), dict(item))
        return Batch(tuple(item) if isinstance(item, tuple) else (item,))

    def cloned(self) -> Batch:
        with torch.inference_mode(False):
            return self.mapped(lambda tensor: tensor.detach().clone())

    def beside(self, weights: Iterable[Tensor]) -> Batch:
        """Moves it to the CPU if `weights` are all there, as they often are by the time of the conversion."""
        if all(tensor.is_cpu for tensor in self.tensors) or {each.device.type for each in weights} != {"cpu"}:
            return self
        return self.mapped(Tensor.cpu)

    def mapped(self, change: Callable[[Any], Any], leaf: type = Tensor) -> Batch:
        args, kwargs = map_tensors(change, (self.args, self.kwargs), leaf)
        return Batch(args, kwargs, self.random_state)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in named_tensors((self.args, dict(sorted(self.kwargs.items()))), "")]

    @property
    def size_in_bytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors)

    @property
    def samples(self) -> int:
        return next((len(tensor) for tensor in self.tensors if tensor.dim() > 1), 1)


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}.{fields[index]}" if fields else f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for entry in dataclasses.fields(value):
            yield from named_tensors(getattr(value, entry.name), f"{name}.{entry.name}")


def map_tensors(change: Callable[[Any], Any], value: Any, leaf: type = Tensor) -> Any:
    if isinstance(value, leaf):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_tensors(change, item, leaf) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_tensors(change, item, leaf) for key, item in value.items()}
        if type(value) is dict or not hasattr(value, "__setitem__"):
            return entries
        mapping: Any = copy.copy(value)
        for key, item in entries.items():
            mapping[key] = item
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for entry in dataclasses.fields(value):
            object.__setattr__(instance, entry.name, map_tensors(change, getattr(value, entry.name), leaf))
        return instance
    return value


def with_replaced(value: Any, old: Iterable[Tensor], new: Iterable[Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), value)


def split_like(weight: Tensor, matrices: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parts of a weight that has such matrices side by side."""
    parts = weight.split([each.shape[1] for each in matrices.values()], 1)
    return {name: part.contiguous() for name, part in zip(matrices, parts, strict=True)}


def as_float(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def float_tensors(output: Any) -> list[Tensor]:
    """With the quantized ones that stand for such."""
    tensors = (tensor for _, tensor in named_tensors(output, ""))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_quantized]


def float_outputs(output: Any) -> Outputs:
    tensors = ((name, as_float(tensor)) for name, tensor in named_tensors(output, "output"))
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point() and tensor.numel()}


@contextlib.contextmanager
def same_randomness(seed: int, batch: Batch | None = None) -> Iterator[None]:
    """Makes random ops draw alike in every pass, and leaves the script's generators as they were."""
    generators = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            generators += backend.default_generators
    with contextlib.ExitStack() as states:
        for generator in generators:
            states.callback(generator.set_state, generator.get_state())
            generator.manual_seed(SEED_OFFSET + seed)
        if torch.backends.mps.is_available():  # It does not show its generator.
            states.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(SEED_OFFSET + seed)
        if batch and batch.random_state is not None:
            torch.set_rng_state(batch.random_state)
        yield


def memory_of(dense: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy. The tensor must outlive them."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")
