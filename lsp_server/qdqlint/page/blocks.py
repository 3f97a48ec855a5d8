"""Finds the numbered blocks that a model repeats, from the names of its layers alone.

`model.layers.3.mlp.up_proj` is the projection `mlp.up_proj` of the block `3` in the stack `model.layers`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.report import Layer

_END_OF_NUMBERED = re.compile(r"(?<=\d)\.")
_FIRST_NUMBER = re.compile(r"\d+\.")
_INNER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_LEAST_FILLED = 0.6
"""Blocks of two unrelated kinds fill half of a map."""
_MOST_PROJECTIONS = 24
"""Beyond that, numbered siblings such as experts share a cell."""

_Cells = dict[tuple[str, str], list[int]]


@dataclass(frozen=True)
class BlockMap:
    """One stack of blocks, such as a transformer's encoder."""

    stack: str
    """What the names of its layers start with, up to the block's number."""
    blocks: list[str]
    projections: list[str]
    cells: list[list[list[int]]]
    """By projection and block, the indices of the layers."""


def block_maps(layers: Sequence[Layer]) -> list[BlockMap]:
    stacks: dict[str, dict[int, str]] = defaultdict(dict)
    for index, layer in enumerate(layers):
        if layer.weight_bytes and (found := _FIRST_NUMBER.search(layer.fqn)):
            stacks[layer.fqn[: found.start()]][index] = layer.fqn[found.start() :]
    return list(filter(None, (_best_map(stack, names, layers) for stack, names in stacks.items())))


def _best_map(stack: str, names: dict[int, str], layers: Sequence[Layer]) -> BlockMap | None:
    """Blocks may be nested in stages. The right depth is the one that leaves the fewest projections."""
    deepest = max(len(_END_OF_NUMBERED.findall(name)) for name in names.values())
    splits = (_quantized(_cells(names, depth), layers) for depth in range(1, deepest + 1))
    maps = [_map(stack, cells) for cells in splits if _is_regular(cells)]
    return min(maps, key=lambda each: len(each.projections), default=None)


def _cells(names: dict[int, str], depth: int) -> _Cells:
    def split(name: str) -> tuple[str, str]:
        end = [found.start() for found in _END_OF_NUMBERED.finditer(name)][:depth][-1]
        return name[:end], name[end + 1 :]

    places = {index: split(name) for index, name in names.items()}
    has_many = len({projection for _, projection in places.values()}) > _MOST_PROJECTIONS
    cells: _Cells = defaultdict(list)
    for index, (block, projection) in places.items():
        cells[block, _INNER_NUMBER.sub("*", projection) if has_many else projection].append(index)
    return cells


def _quantized(cells: _Cells, layers: Sequence[Layer]) -> _Cells:
    """Without the projections that are in float in every block, such as norms."""
    kept = {projection for (_, projection), found in cells.items() if any(layers[x].quantized for x in found)}
    return {place: found for place, found in cells.items() if place[1] in kept}


def _is_regular(cells: _Cells) -> bool:
    blocks, projections = len({block for block, _ in cells}), len({projection for _, projection in cells})
    return min(blocks, projections) > 1 and len(cells) >= _LEAST_FILLED * blocks * projections


def _map(stack: str, cells: _Cells) -> BlockMap:
    blocks, projections = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    rows = [[cells.get((block, projection), []) for block in blocks] for projection in projections]
    return BlockMap(stack, blocks, projections, rows)
