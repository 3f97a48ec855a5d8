"""The inputs and the outputs of a model, as tensors."""

from __future__ import annotations

import contextlib
import copy
import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.nesting import PLAIN, Array, map_tensors, named_leaves, named_tensors

Outputs = dict[str, Tensor]
"""A tensor for each floating-point output of the model, by names such as `output[0]`."""

SEED_OFFSET = 0x51D3_0000
"""Keeps our seeds from the small ones of scripts: a probe must not repeat the draws that made a weight."""
_MOST_DENSE_VALUES = 1 << 26


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    random_state: Tensor | None = None
    """The CPU generator's at the time of the script's call: what a random op drew then is an input too."""
    seen_within: str | None = None
    """The qualified name of the model's `__call__`, whose own code has already changed these arguments."""
    autocast: Autocast = field(default_factory=Autocast)
    """The one that the script called the model under, or handed the batch over under."""

    @staticmethod
    def of(item: Any) -> Batch:
        """A tuple is the positional arguments, a mapping the keyword ones, anything else the only one."""
        if isinstance(item, Mapping):
            return Batch((), dict(item), autocast=Autocast.of_script())
        return Batch(tuple(item) if isinstance(item, tuple) else (item,), autocast=Autocast.of_script())

    def given_to(self, model: nn.Module) -> Any:
        """The model's output. An override of `__call__` that has had these arguments does not run again."""
        if call_name(model) == self.seen_within:
            return nn.Module.__call__(model, *self.args, **self.kwargs)
        return model(*self.args, **self.kwargs)

    def cloned(self) -> Batch:
        def clone(each: Tensor | Array) -> Tensor | Array:
            return each.detach().clone() if isinstance(each, Tensor) else copy.copy(each)

        with torch.inference_mode(False):
            return self.mapped(clone, (Tensor, Array))

    def beside(self, weights: Iterable[Tensor]) -> Batch:
        """Moves it to the CPU if `weights` are all there, as they often are by the time of the conversion."""
        if all(tensor.is_cpu for tensor in self.tensors) or {each.device.type for each in weights} != {"cpu"}:
            return self
        return self.mapped(Tensor.cpu)

    def mapped(self, change: Callable[[Any], Any], leaf: type | tuple[type, ...] = Tensor) -> Batch:
        args, kwargs = map_tensors(change, (self.args, self.kwargs), leaf)
        return replace(self, args=args, kwargs=kwargs)

    @property
    def leaves(self) -> list[Any]:
        return [each for _, each in named_leaves((self.args, dict(sorted(self.kwargs.items()))), "")]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.leaves if isinstance(each, Tensor)]

    @property
    def values(self) -> list[Tensor]:
        """The numbers that its tensors and arrays hold, each as a dense tensor of real ones."""
        return [stored_values(each) for each in map(as_tensor, self.leaves) if each is not None]

    @property
    def is_data(self) -> bool:
        """Whether it has samples that can be given again. Beside tensors, any object is an option."""
        if values := self.values:
            return any(each.numel() for each in values)
        leaves = [each for each in self.leaves if each is not None]
        return bool(leaves) and all(isinstance(each, PLAIN) for each in leaves)

    @property
    def size_in_bytes(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.values)

    @property
    def samples(self) -> int:
        tensors = (each for each in map(as_tensor, self.leaves) if each is not None)
        return next((each.size(0) for each in tensors if each.dim() > 1 and each.size(0)), 1)


def call_name(model: nn.Module) -> str:
    return type(model).__call__.__qualname__


def split_like(weight: Tensor, matrices: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parts of a weight that has such matrices side by side."""
    parts = weight.split([each.shape[1] for each in matrices.values()], 1)
    return {name: part.contiguous() for name, part in zip(matrices, parts, strict=True)}


def torch_name(dtype: torch.dtype) -> str:
    """Its name in `torch`, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def as_float(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def as_tensor(leaf: Any) -> Tensor | None:
    """None for anything but a tensor or an array of numbers."""
    if isinstance(leaf, Array):
        import numpy

        array = numpy.array(leaf)
        return torch.from_numpy(array) if array.ndim and array.dtype.kind in "biufc" else None
    return leaf if isinstance(leaf, Tensor) else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def address_of(tensor: Tensor) -> int:
    """Equal for tensors over the same values. A subclass or a sparse one has no memory to tell it by."""
    has_memory = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)
    return (tensor.data_ptr() if has_memory else 0) or id(tensor)


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """TorchScript's table of them has no `get`."""
    return dict(module._parameters.items()).get(name)


def stored_values(tensor: Tensor) -> Tensor:
    """Dense and real, without the zeros of a sparse tensor, and without padding a nested one."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    if not is_dense(tensor):
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else as_float(tensor)


def float_tensors(output: Any) -> list[Tensor]:
    """With the quantized ones that stand for such."""
    tensors = (tensor for _, tensor in named_tensors(output, ""))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_quantized]


def float_outputs(output: Any) -> Outputs:
    found = ((name, as_tensor(each)) for name, each in named_leaves(output, "output"))
    tensors = ((name, _comparable(each)) for name, each in found if each is not None)
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point() and tensor.numel()}


def _comparable(output: Tensor) -> Tensor:
    """Two sparse outputs may have their zeros in other places."""
    is_small = not output.is_nested and output.numel() <= _MOST_DENSE_VALUES
    return stored_values(output.to_dense() if is_small and not is_dense(output) else output)


@contextlib.contextmanager
def same_randomness(seed: int) -> Iterator[None]:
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
        yield


@contextlib.contextmanager
def as_called(seed: int, batch: Batch) -> Iterator[None]:
    """For a pass over `batch`, with the random numbers and the autocast of the script's own call."""
    with same_randomness(seed), batch.autocast.on():
        if batch.random_state is not None:
            torch.set_rng_state(batch.random_state)
        yield


def memory_of(dense: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy. The tensor must outlive them."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")
