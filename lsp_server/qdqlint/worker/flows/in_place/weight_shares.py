"""Whether a class of layers that a library passes over is large enough to tell the user of."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import weight_address

_NOTABLE_SHARE = 0.1
"""Of all weights. Less is a router or a small projection, which had better stay in float."""


def notable_share(module: nn.Module, pairs: Sequence[LayerPair]) -> float | None:
    """The part of the model's weights that is in modules of this one's class. None if it is small."""
    alike = (each.reference for each in pairs if type(each.reference) is type(module))
    count = sum(value.numel() for each in alike for value in (bare_weights(each) or matrices(each)).values())
    weights = {
        weight_address(value): value.numel() for each in pairs for value in matrices(each.reference).values()
    }
    share = count / sum(weights.values())
    return share if share >= _NOTABLE_SHARE else None
