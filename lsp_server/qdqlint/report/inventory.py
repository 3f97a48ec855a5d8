"""What a quantized model is made of."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Inventory:
    """The sizes of a quantized model."""

    saved_bytes: int | None = None
