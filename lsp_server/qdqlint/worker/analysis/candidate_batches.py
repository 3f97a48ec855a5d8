"""Bounds the work on the candidates of a large model, by choosing the batches that they get."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from statistics import median

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Shadows

_MOST_EXACT_MACS = 5e10
_ENOUGH_POSITIONS = 256


def is_large(layers: Sequence[Layer], shadows: Shadows) -> bool:
    """Whether it takes too long to run every shadow on every batch."""
    return sum(layers[index].macs * len(each) for index, each in shadows.by_layer.items()) > _MOST_EXACT_MACS


def chosen_seeds(
    layers: Sequence[Layer],
    shadows: Shadows,
    planning: Collection[int],
    measured: Collection[int],
    scored: Collection[int],
) -> set[int]:
    """A weight's error shows in a few hundred tokens, but a static range may clip in any batch.

    So with observers all planning batches count, and one other, which calibration may not have seen.
    Without, those come first whose formats are `scored` already.
    """
    positions = [each.macs / each.weight_count for each in layers if each.macs and each.weight_count]
    if shadows.observe or not positions:
        return {*planning, *sorted(set(measured).difference(planning))[:1]}
    count = math.ceil(_ENOUGH_POSITIONS * len(measured) / median(positions))
    return set(sorted(planning, key=lambda seed: (seed not in scored, seed))[:count])
