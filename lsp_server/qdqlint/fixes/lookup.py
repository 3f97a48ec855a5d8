"""A run's layers by name, without a pass over thousands of them for each of its fixes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from qdqlint.report import Conversion, Layer

_recent: deque[tuple[Conversion, Mapping[str, Layer]]] = deque(maxlen=2)


def layers_of(run: Conversion) -> Mapping[str, Layer]:
    """By identity, since comparing two runs would take longer than the pass."""
    for known, layers in tuple(_recent):
        if known is run:
            return layers
    layers = run.layers_by_name()
    _recent.append((run, layers))
    return layers
