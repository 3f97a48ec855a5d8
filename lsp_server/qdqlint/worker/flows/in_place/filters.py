"""Tells which layers a filter function has left in float, among those of the kinds that it selects."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from qdqlint.report.layer import FilteredOut
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.overrides import PlacedOverride
from qdqlint.worker.flows.in_place.pair import LayerPair


@runtime_checkable
class Filter(Protocol):
    """What a library's override also tells, if it stands for a filter function."""

    @property
    def group_size(self) -> int | None: ...

    @property
    def by_name(self) -> bool:
        """Whether the function may go by a module's name."""


def reads_name(function: Callable[..., Any]) -> bool:
    """Whether it may use its second argument. Asking it with another name would repeat its effects."""
    if not inspect.isfunction(function) or function.__code__.co_argcount < 2:
        return True
    code = function.__code__
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    used = {name for each in loads for name in (each if isinstance(each, tuple) else [each])}
    return code.co_varnames[1] in {*used, *code.co_cellvars}


def with_filtered_out(pairs: Sequence[LayerPair], placed: Sequence[PlacedOverride]) -> list[LayerPair]:
    """`pairs` already know their overrides. A layer that several filters leave goes to the last."""
    found = list(pairs)
    for index, each in enumerate(placed):
        if each.entry.scope != "filter" or not isinstance(entry := each.entry, Filter):
            continue
        reached = {i: x for i, x in enumerate(pairs) if each.relative(x.layer.module) is not None}
        for kind in {type(x.reference) for x in reached.values() if x.layer.override == index}:
            alike = {i: matrices(x.reference) for i, x in reached.items() if type(x.reference) is kind}
            weights = {i: own["weight"] for i, own in alike.items() if "weight" in own}
            total = sum(weight.numel() for weight in weights.values())
            for position, weight in weights.items():
                layer, width, group = pairs[position].layer, weight.shape[-1], entry.group_size
                if not layer.quantized and layer.override is None and not layer.left_in_float:
                    misfit = group if group and width % group else None
                    left = FilteredOut(index, weight.numel() / total, width, misfit, entry.by_name)
                    found[position] = pairs[position].with_layer(filtered_out=left)
    return found
