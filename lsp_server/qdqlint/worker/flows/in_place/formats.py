"""The ladder of integer formats that the planner chooses a layer's weight from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch

from qdqlint.report import Candidate, QParams
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import Ladder
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.transposed import is_transposed

Spell = Callable[[LayerPair, QParams], "str | None"]
"""The config that gives a layer such a weight and keeps its activations, if the library has one."""
_Grid = tuple[int, "int | None", bool]
"""Bits, the size of a group, and whether it is symmetric."""

_NARROW_BITS = (4, 5, 6)
_GROUPS = (32, 64, 128)
_LARGE_GROUPS = (256, 192)


def ladders_of(pairs: Sequence[LayerPair], spell: Spell, narrow_range: bool = False) -> dict[int, Ladder]:
    """All layers get the same sizes of groups where they fit, so that one key can be the default."""
    weights = {
        index: pair.reference.get_parameter("weight")
        for index, pair in enumerate(pairs)
        if pair.weight and not pair.whole and tuple(pair.weight_names) == ("weight",)
        if not is_transposed(pair.reference)
    }
    weights = {index: each for index, each in weights.items() if each.dim() == 2}
    large = max(_LARGE_GROUPS, key=lambda size: sum(each.shape[1] % size == 0 for each in weights.values()))
    present = {grid for index in weights if (grid := _present(pairs[index].layer.weight_qparams))}
    groups = [*sorted({*_GROUPS, large, *(group for _, group, _ in present if group)}), None]
    # At 8 bits, neither a zero point nor a group gains enough to be worth its bytes.
    grids: list[_Grid] = [*product(_NARROW_BITS, groups, (True, False)), (8, None, True)]
    grids += sorted(present.difference(grids), key=str)
    ladders = {}
    for index, value in weights.items():
        pair = pairs[index]
        assert pair.weight
        if formats := tuple(_formats(pair, value, grids, spell, narrow_range)):
            ladders[index] = Ladder(pair.weight, value.shape, formats, torch.finfo(torch.float32).tiny)
    return ladders


def _present(weight: QParams | None) -> _Grid | None:
    if not weight or weight.quant_max is None or weight.granularity == "per-tensor":
        return None
    return weight.quant_max.bit_length() + 1, weight.group_size, weight.symmetric is not False


def _formats(
    pair: LayerPair, value: torch.Tensor, grids: Sequence[_Grid], spell: Spell, narrow_range: bool
) -> Iterator[Candidate]:
    width, activation = value.shape[1], next(iter(pair.layer.input_qparams), None)
    for bits, group, symmetric in grids:
        if width % (group or width):
            continue
        if spelling := spell(pair, _qparams(bits, group, symmetric, narrow_range)):
            weight = _qparams(bits, None if group == width else group, symmetric, narrow_range)
            yield Candidate(
                f"int{bits}-{f'g{group}' if group else 'channel'}{'' if symmetric else '-asymmetric'}",
                f"{'' if symmetric else 'asymmetric '}int{bits} "
                + (f"in groups of {group}" if group else "per-channel"),
                local_sqnr_db=0.0,
                weight=weight,
                activation=activation,
                weight_bytes=stored_bytes(value, weight, 0),
                spelling=spelling,
            )


def _qparams(bits: int, group: int | None, symmetric: bool, narrow_range: bool) -> QParams:
    reach = 2 ** (bits - 1)
    return QParams(
        f"int{bits}",
        "per-group" if group else "per-channel",
        symmetric=symmetric,
        group_size=group,
        quant_min=-reach + (symmetric and narrow_range),
        quant_max=reach - 1,
    )
