"""Rescales a float model as its quantized one was rescaled, where we did not see that happen.

SmoothQuant, AWQ and equalization divide the channels that one layer makes, and multiply the weights of those
that read them. The model computes the same, but each of these layers differs from its namesake by far more
than any rounding. So the factors are read from the weights, and applied to the float model too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, as_called, float_outputs, own_parameter
from qdqlint.worker.flows.in_place.pair import evaluating
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter, is_plain, shared_copy
from qdqlint.worker.flows.in_place.spill import NoRoomError, is_worth_spilling, spilled
from qdqlint.worker.flows.in_place.state import ModelState
from qdqlint.worker.flows.model_copies import call_model

_SAMPLED_ROWS = 64
_EXPLAINED = 4.0
"""Factors are real if they leave this many times less of a weight's error. Rounding leaves nearly all."""
_EXPLAINED_IN_WIDE_ROWS = 1.25
"""Enough for a row of many values, of whose rounding one factor explains next to nothing."""
_WIDE = 64
_ROUNDING_STEPS = 32
"""The rescaled model's output may differ by this many times the precision of its dtype."""
_MOST_ERROR = 0.05


@dataclass(frozen=True, eq=False)
class _Factors:
    """What one module's output channels were multiplied by."""

    module: str
    values: Tensor


def rescaled(
    original: nn.Module, stored_weight: Callable[[str], Tensor | None], example: Batch
) -> nn.Module | None:
    """A copy that shares all other weights. None if there are no such factors, or they change the output.

    `stored_weight` gives the quantized model's weight, dequantized, by the name of its module.
    """
    weighted = {name: x for name, x in original.named_modules() if _weight_of(x) is not None}
    known = [each for name, x in weighted.items() for each in _of_norm(name, x, stored_weight)]
    norms = {each.module for each in known}
    readers: dict[str, _Factors] = {}
    for name, module in weighted.items():
        is_layer = isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
        if is_layer and (stored := stored_weight(name)) is not None and stored.shape == module.weight.shape:
            read, made = _of_layer(module.weight.detach(), stored, known)
            readers |= {name: read} if read else {}
            known += [] if made is None else [_Factors(name, made)]
    if not readers:
        return None

    model, makers = shared_copy(original), {each.module: each for each in readers.values()}
    for name in makers.keys() | readers.keys():
        norm = stored_weight(name) if name in norms else None
        _rescale(model.get_submodule(name), makers.get(name), readers.get(name), norm)
    return model if _agree(original, model, example) else None


def without_input_factors(value: Tensor, stored: Tensor) -> Tensor:
    """The stored weight of a module that rescales its own input, with that undone."""
    if value.dim() != 2:
        return stored
    undone = stored / _row_factors(value.T, stored.T).to(stored)
    return undone if _EXPLAINED * _distance(value, undone) < _distance(value, stored) else stored


def _weight_of(module: nn.Module) -> Tensor | None:
    weight = own_parameter(module, "weight")
    return weight.detach() if weight is not None and is_plain(weight) else None


def _of_norm(name: str, norm: nn.Module, stored_weight: Callable[[str], Tensor | None]) -> Iterator[_Factors]:
    weight = _weight_of(norm)
    if weight is None or weight.dim() != 1 or (stored := stored_weight(name)) is None:
        return
    if stored.shape == weight.shape and not torch.equal(stored.to(weight), weight):
        for offset in (0, 1):  # Some norms multiply by one plus their weight.
            yield _Factors(name, _usable((stored.to(weight).float() + offset) / (weight.float() + offset)))


def _of_layer(value: Tensor, stored: Tensor, known: list[_Factors]) -> tuple[_Factors | None, Tensor | None]:
    """The known factors that a layer undoes at its input, and its own factors."""
    rows = slice(None, None, max(1, len(value) // _SAMPLED_ROWS))
    sample, target = value[rows].float(), stored[rows].to(value.device).float()
    explained = _EXPLAINED_IN_WIDE_ROWS if value[0].numel() >= _WIDE else _EXPLAINED

    def misfits(read: _Factors | None) -> tuple[float, float]:
        """Without factors of its own, and with them."""
        expected = _scaled(sample, None, read)
        fitted = expected * _along(_row_factors(expected, target), 0, expected)
        return _distance(expected, target), explained * _distance(fitted, target)

    fitting = (each for each in known if len(each.values) == value.shape[1])
    tried = {each: misfits(each) for each in (None, *fitting)}
    read = min(tried, key=lambda each: min(tried[each]))
    plain, fitted = tried[read]
    is_exact = plain <= (_ROUNDING_STEPS * torch.finfo().eps) ** 2 * energy(target)
    has_own = fitted < plain and not is_exact
    return read, _row_factors(_scaled(value, None, read), stored.to(value.device)) if has_own else None


def _row_factors(value: Tensor, stored: Tensor) -> Tensor:
    """By least squares."""
    value, stored = value.flatten(1).float(), stored.flatten(1).float()
    return _usable(torch.linalg.vecdot(value, stored) / torch.linalg.vecdot(value, value))


def _usable(factors: Tensor) -> Tensor:
    """A channel of zeros, before rounding or after it, tells no factor."""
    return factors.where(factors.isfinite() & (factors != 0), 1)


def _along(factors: Tensor, dim: int, like: Tensor) -> Tensor:
    return factors.view(-1, *[1] * (like.dim() - dim - 1)).to(like.device)


def _scaled(value: Tensor, made: _Factors | None, read: _Factors | None) -> Tensor:
    scaled = value.float()
    scaled = scaled * _along(made.values, 0, value) if made else scaled
    return (scaled / _along(read.values, 1, value) if read else scaled).to(value.dtype)


def _distance(a: Tensor, b: Tensor) -> float:
    return energy(a.float() - b.float())


def _rescale(module: nn.Module, made: _Factors | None, read: _Factors | None, norm: Tensor | None) -> None:
    """A norm takes the weight of its namesake, which is exact."""
    parameters = dict(module.named_parameters(recurse=False))
    weight = _scaled(parameters["weight"], made, read) if norm is None else norm.to(parameters["weight"])
    with contextlib.suppress(NoRoomError):  # It then stays in memory.
        weight = spilled(weight) if is_worth_spilling(weight) else weight
    module._parameters["weight"] = frozen_parameter(weight)
    if made and "bias" in parameters:
        module._parameters["bias"] = frozen_parameter(_scaled(parameters["bias"], made, None))


@torch.no_grad()
def _agree(original: nn.Module, copy: nn.Module, example: Batch) -> bool:
    """Factors that some reader does not undo are real damage, and must be reported as that."""

    def outputs(model: nn.Module) -> Mapping[str, Tensor]:
        with evaluating(model), ModelState(model).restored(model.modules()), as_called(0, example):
            return {
                name: x.nan_to_num(0, 0, 0) for name, x in float_outputs(call_model(model, example)).items()
            }

    want, got = outputs(original), outputs(copy)
    precision = max(1e-5, *(torch.finfo(x.dtype).eps for x in original.parameters() if x.is_floating_point()))
    limit = min(_ROUNDING_STEPS * precision, _MOST_ERROR) ** 2
    both = ((x, got[name]) for name, x in want.items() if name in got and x.shape == got[name].shape)
    return all(_distance(a, b) <= limit * energy(a.float()) for a, b in both)
