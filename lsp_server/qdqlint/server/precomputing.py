"""Prepares large results for the first hover, once their diagnostics are out."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from weakref import WeakSet

from qdqlint.session.diagnostics.diagnosis import Diagnosis

_MANY_LAYERS = 500
_TABLES = (
    *("layers_by_location", "layers_by_definition", "modules_by_definition", "instances_by_class"),
    *("findings_by_line", "findings_by_layer", "estimators"),
)
_done: WeakSet[Diagnosis] = WeakSet()


def precompute(diagnosis: Diagnosis) -> Iterator[None]:
    """A step at a time."""
    if diagnosis in _done or sum(len(each.layers) for each in diagnosis.report.conversions) < _MANY_LAYERS:
        return
    for table in _TABLES:
        getattr(diagnosis, table)
        yield
    # A full collection would walk every layer and syntax node, at a moment when the user is typing.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    _done.add(diagnosis)
