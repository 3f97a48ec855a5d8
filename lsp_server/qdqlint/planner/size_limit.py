"""`--max-size`, which bounds a model's packed bytes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

from qdqlint.planner.moves import weight_count
from qdqlint.report import Conversion

_FORM = re.compile(r"([+-]?)\s*(\d+\.?\d*|\.\d+)\s*(%|bits?|(?:([kmg])i?)?b|)")
_UNITS = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


@dataclass(frozen=True)
class SizeLimit:
    """A size, or with a sign a change of the present one. Bits are an average, scales included."""

    amount: float
    unit: Literal["bytes", "percent", "bits"]
    is_change: bool = False

    @classmethod
    def parse(cls, text: str) -> SizeLimit:
        """Raises `ValueError`. A KB is 1,024 bytes, as in every size that qdqlint shows."""
        if not (found := _FORM.fullmatch(text.strip().lower())):
            raise ValueError(f"a size must look like 12MB, +5% or 4.5bits, not {text!r}")
        sign, digits, unit, prefix = found.groups()
        amount = float(sign + digits)
        if unit == "%" and not sign:
            raise ValueError(f"{text.strip()} could be a part of the size or a growth, so give it a + or a -")
        if unit == "%":
            return cls(amount, "percent", is_change=True)
        if unit.startswith("bit"):
            return cls(amount, "bits", bool(sign))
        return cls(amount * _UNITS[prefix], "bytes", bool(sign))

    def bytes_for(self, conversion: Conversion) -> int:
        present = conversion.weight_bytes
        if self.unit == "bits":
            amount = self.amount * sum(map(weight_count, conversion.layers)) / 8
            base = sum(layer.weight_bytes for layer in conversion.layers if not layer.weight_qparams)
        else:
            amount, base = self.amount * (present / 100 if self.unit == "percent" else 1), 0
        return math.floor((present if self.is_change else base) + amount)


def average_bits(conversion: Conversion, start: Conversion) -> float | None:
    """Over the weights that `start` has quantized."""
    counts = {layer.fqn: count for layer in start.layers if (count := weight_count(layer))}
    others = start.layers_by_name().keys() - counts.keys()  # An edit may rename a layer that it changes.
    packed = sum(layer.weight_bytes for layer in conversion.layers if layer.fqn not in others)
    return 8 * packed / sum(counts.values()) if counts else None
