"""The backends that qdqlint knows, by ExecuTorch's `backend_id`."""

from __future__ import annotations

from typing import Any

from qdqlint.worker.backends.delegates import ethos_u, tosa, vgf
from qdqlint.worker.backends.delegates.backend import Backend, specs_of
from qdqlint.worker.backends.lowering_record import LoweringRecord

BACKENDS = {
    "XnnpackBackend": Backend("XNNPACK"),
    "TOSABackend": tosa.Tosa("TOSA"),
    "EthosUBackend": ethos_u.EthosU("Ethos-U"),
    "VgfBackend": vgf.Vgf("VGF"),
}


def backend_of(partition: Any) -> Backend:
    """One that is not listed is taken to be built into the ExecuTorch runtime."""
    return BACKENDS.get(partition.backend_id) or Backend(partition.backend_id)


def destinations(record: LoweringRecord) -> dict[Backend, str]:
    """The backends of a lowering, with their targets. A partitioner counts even if it took nothing."""
    asked = (getattr(partitioner, "delegation_spec", None) for partitioner in record.partitioners)
    holders = [*filter(None, asked), *record.partitions]
    return {backend_of(each): backend_of(each).target(specs_of(each)) for each in holders}


def missing_compiler(record: LoweringRecord) -> str | None:
    return next(filter(None, (backend.missing_compiler() for backend in destinations(record))), None)
