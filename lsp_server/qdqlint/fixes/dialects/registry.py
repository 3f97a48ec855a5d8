"""Which dialect writes the config of which flow."""

from __future__ import annotations

import importlib
from typing import Protocol, cast

from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.report import Conversion


class Dialect(Protocol):
    """The functions of a module that turns a `SetConfig` into an edit of one library's config."""

    def write(self, change: ConfigChange) -> None:
        """Makes the edit through `change.builder`, or raises `NotEditableError`."""

    def is_whole_config(self, key: str, conversion: Conversion) -> bool:
        """Whether this candidate replaces a layer's config, rather than changing a part of it."""


DIALECTS = {
    "pt2e": "qdqlint.fixes.dialects.pt2e.dialect",
    "fx": "qdqlint.fixes.dialects.fx",
    "eager": "qdqlint.fixes.dialects.eager.dialect",
    "torchao": "qdqlint.fixes.dialects.torchao.dialect",
    "llmcompressor": "qdqlint.fixes.dialects.llmcompressor.dialect",
    "bitsandbytes": "qdqlint.fixes.dialects.bitsandbytes.dialect",
    "modelopt": "qdqlint.fixes.dialects.modelopt.dialect",
}
"""The module of each flow. It is imported on first use, since `check` must start quickly."""


def dialect_of(conversion: Conversion) -> Dialect | None:
    module = DIALECTS.get(conversion.flow) if conversion.config else None
    return cast(Dialect, importlib.import_module(module)) if module else None
