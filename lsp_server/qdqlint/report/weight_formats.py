"""The `weight-formats` setting: the formats that a fix may give a weight, since the runtime has them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from qdqlint.report.candidate import Candidate
from qdqlint.report.figures import QParams
from qdqlint.report.layer import CUSTOM, Layer

NAME = re.compile(r"([a-z]*(int|fp|nf)\d+|b?float\d\w*)(-(tensor|channel|g[1-9]\d*)(-asymmetric)?)?")
"""A dtype alone stands for all of its formats."""


def name_of(weight: QParams) -> str:
    scales = f"g{weight.group_size}" if weight.group_size else weight.granularity.removeprefix("per-")
    return f"{_dtype_of(weight)}-{scales}{'-asymmetric' * (weight.symmetric is False)}"


def allows(names: Collection[str], layer: Layer, candidate: Candidate) -> bool:
    """Float, the present format and the user's own configs need no name. No names at all allow any format."""
    now, then = layer.weight_qparams, candidate.weight
    if not (names and now and then) or candidate.key.startswith(CUSTOM) or name_of(then) == name_of(now):
        return True
    # A group as wide as the layer is described as per-channel, and only its key has the size.
    return candidate.key in names or not _names_for(then).isdisjoint(names)


def unused_note(names: Sequence[str], layers: Sequence[Layer]) -> str | None:
    if not names:
        return None
    weights = [layer.weight_qparams for layer in layers]
    weights += [each.weight for layer in layers for each in (*layer.candidates, *layer.formats)]
    known = {name for weight in filter(None, weights) for name in _names_for(weight)}
    if unused := [name for name in names if name not in known]:
        return f"`weight-formats` names {', '.join(unused)}, which no fix can give a layer of this model."
    return None


def _names_for(weight: QParams) -> set[str]:
    dtype = _dtype_of(weight)
    return {dtype.partition("_")[0], dtype, name_of(weight)}


def _dtype_of(weight: QParams) -> str:
    """A graph stores narrower weights as int8. Seven bits are only an int8 kernel's reduced range."""
    return f"int{weight.bits}" if weight.dtype == "int8" and weight.bits < 7 else weight.dtype
