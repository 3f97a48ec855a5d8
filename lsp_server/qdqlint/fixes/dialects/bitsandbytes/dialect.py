"""Has a fix written where the script chose the format: in its config, or where it builds the layers."""

from __future__ import annotations

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.dialects.bitsandbytes.config import edit_config
from qdqlint.fixes.dialects.bitsandbytes.layers import edit_layers
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.report import Conversion
from qdqlint.report.layer import FLOAT


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return True


def write(change: ConfigChange) -> None:
    if other := next((layer for layer, keys in change.swaps if FLOAT not in keys), None):
        raise NotEditableError(f"bitsandbytes has one format for all layers, and none for {other.fqn} alone")
    floats = [layer for layer, _ in change.swaps]
    if change.config.dialect == "transformers":
        edit_config(change, floats)
    else:
        edit_layers(change, floats)
