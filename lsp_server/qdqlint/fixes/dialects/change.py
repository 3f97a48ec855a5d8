"""What a dialect is given to write."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.code import Code, UserFunction
from qdqlint.report import Conversion, Layer, Override, Report
from qdqlint.report.layer import CUSTOM
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.edits import string_literal

_recent: deque[tuple[Conversion, Mapping[str, Layer]]] = deque(maxlen=2)


class ConfigChange:
    """A `SetConfig` with the conversion that it is for, and the builder that takes its edits."""

    def __init__(self, fix: SetConfig, report: Report, builder: EditBuilder, candidates: str | None) -> None:
        self.report = report
        self.builder = builder
        self.conversion = report.conversions[fix.conversion_index]
        assert self.conversion.config
        self.config = self.conversion.config
        self.layers = _layers_by_name(self.conversion)
        self.swaps = [(self.layers[name], keys) for name, keys in fix.layers.items() if name in self.layers]
        """The layers that change, each with the keys of its candidates."""
        self.everywhere = fix.everywhere
        """The keys of the candidates for the global config."""
        self._candidates = candidates or ""

    def override_of(self, layer: Layer) -> Override | None:
        return None if layer.override is None else self.conversion.overrides[layer.override]

    def custom_config(self, key: str) -> Code:
        """The code for a candidate from the `candidates` setting."""
        file, _, function = self._candidates.rpartition(":")
        lookup = f"{function}()[{string_literal(key.removeprefix(CUSTOM))}]"
        return Code(lookup, (UserFunction(Path(file).resolve(), function, lookup),))


def _layers_by_name(conversion: Conversion) -> Mapping[str, Layer]:
    """Spares each fix a pass over thousands of layers. By identity, since `==` would take longer still."""
    for known, layers in tuple(_recent):
        if known is conversion:
            return layers
    _recent.append((conversion, layers := conversion.layers_by_name()))
    return layers
