"""The float weights and biases of a prepared model in which a repair has put others in their place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.compare.tensors import Batch


class _Replaced(dict[str, tuple[Tensor, bytes]]):
    """The run's fact about such a model: each float tensor, with the hash of the one that replaced it."""


def tensors_of(prepared: nn.Module) -> dict[str, Tensor]:
    """By dotted name, without those of observers."""
    return {name: table[key] for name, table, key in _places(prepared)}


def keep_replaced(prepared: nn.Module, floats: Mapping[str, Tensor]) -> None:
    replaced = ((name, x) for name, x in tensors_of(prepared).items() if floats.get(name, x) is not x)
    state().remember(prepared, _Replaced({name: (floats[name], _hash(x)) for name, x in replaced}))


def forget_replaced(prepared: nn.Module) -> None:
    state().forget(prepared, _Replaced)


def float_tensors(prepared: nn.Module) -> dict[str, Tensor]:
    """What the script has changed since the repair is its own doing, and is left out."""
    replaced = state().fact(prepared, _Replaced) or _Replaced()
    now = tensors_of(prepared) if replaced else {}
    return {name: x for name, (x, known) in replaced.items() if name in now and _hash(now[name]) == known}


@contextlib.contextmanager
def unrepaired(prepared: nn.Module) -> Iterator[None]:
    """Meanwhile the model holds its float tensors, for a copy to be made of it."""
    floats = float_tensors(prepared)
    swaps = [(table, key, table[key], floats[x]) for x, table, key in _places(prepared) if x in floats]
    for table, key, _, original in swaps:
        table[key] = original
    try:
        yield
    finally:
        for table, key, repaired, _ in swaps:
            table[key] = repaired


def _places(prepared: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, module in prepared.named_modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers, vars(module)
        for table in () if hasattr(module, "calculate_qparams") else tables:
            keys = (key for key, value in table.items() if isinstance(value, Tensor))
            yield from ((f"{path}.{key}" if path else key, table, key) for key in keys)


def _hash(tensor: Tensor) -> bytes:
    return content_key(Batch((tensor.detach(),)))
