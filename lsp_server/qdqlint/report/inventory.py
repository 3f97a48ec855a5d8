"""What a quantized model is made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from qdqlint.report.layer import Layer


@dataclass(frozen=True, slots=True)
class FloatOp:
    """A kind of op that runs in float between quantized layers, at the cost of a round trip."""

    op: str
    calls: int
    modules: tuple[str, ...] = ()
    """The innermost module around each call, without repeats. The root's name is empty."""


@dataclass(frozen=True, slots=True)
class Inventory:
    """What the model holds as the library left it, beyond what its layers say."""

    saved_bytes: int | None = None
    """The size of the file that `torch.save` makes of its state dict."""
    saved_by_dtype: dict[str, int] = field(default_factory=dict)
    """The bytes of that file's tensors, largest first. The rest is names and headers."""
    unused_bytes: int = 0
    """Of those tensors, the ones that a converted graph never reads, such as its float weights."""
    float_ops: tuple[FloatOp, ...] = ()
    """The most frequent first."""


def impact_by_op(layers: Iterable[Layer]) -> dict[str, float]:
    """The impact of all layers of each kind, largest first. Kinds that have none are left out."""
    shares: dict[str, float] = defaultdict(float)
    for layer in layers:
        if layer.impact and layer.impact > 0:
            shares[layer.op] += layer.impact
    return dict(sorted(shares.items(), key=lambda entry: -entry[1]))
