"""qdqlint finds the layer that quantization hurts, says why, and measures the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qdqlint.api import Comparison, compare

__version__ = "0.2.0"
__all__ = ["Comparison", "compare"]


def __getattr__(name: str) -> Any:
    # The worker loads this package in an interpreter that may have none of our dependencies.
    if name in __all__:
        from qdqlint import api

        return getattr(api, name)
    raise AttributeError(f"module 'qdqlint' has no attribute {name!r}")
