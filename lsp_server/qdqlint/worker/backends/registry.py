"""Which backend serves a partition or a partitioner."""

from __future__ import annotations

from qdqlint.worker.backends import arm, xnnpack
from qdqlint.worker.backends.backend import Backend, specs_of
from qdqlint.worker.backends.trail import Trail

_BACKENDS: dict[str, Backend] = {**arm.BACKENDS, **xnnpack.BACKENDS}


def backend_of(backend_id: str) -> Backend:
    return _BACKENDS.get(backend_id) or xnnpack.BuiltIn(backend_id)


def destinations(trail: Trail) -> dict[Backend, str]:
    """With their targets. A partitioner counts although it took nothing."""
    lowered = trail.program("lowered")
    asked = (getattr(partitioner, "delegation_spec", None) for partitioner in trail.partitioners)
    holders = [*filter(None, asked), *(lowered.delegates.values() if lowered else ())]
    return {
        backend_of(each.backend_id): backend_of(each.backend_id).target(specs_of(each)) for each in holders
    }
