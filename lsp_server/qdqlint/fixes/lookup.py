"""A run's layers by name, without a pass over thousands of them for each of its fixes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from qdqlint.report import Layer, Run

_recent: deque[tuple[Run, Mapping[str, Layer]]] = deque(maxlen=2)


def layers_of(run: Run) -> Mapping[str, Layer]:
    """By identity, since comparing two runs would take longer than the pass."""
    for known, layers in tuple(_recent):
        if known is run:
            return layers
    layers = run.layers_by_name()
    _recent.append((run, layers))
    return layers
