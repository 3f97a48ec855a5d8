"""Writes the artifacts of one lowering."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from qdqlint.report.lowering import STAGES, Lowering
from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.delegates.backend import PartitionDetails
from qdqlint.worker.backends.lowering_record import LoweringRecord


def write_artifacts(
    root: str, number: int, lowering: Lowering, record: LoweringRecord, partitions: Sequence[PartitionDetails]
) -> tuple[str, ...]:
    """Makes a folder for them under `root`, and returns their paths."""
    method = lowering.method if lowering.method != "forward" else ""
    words = (str(number), lowering.model, method, lowering.target or lowering.backend)
    folder = Path(root, _file_name("-".join(filter(None, words))))
    folder.mkdir(parents=True, exist_ok=True)
    paths = {folder / _file_name(name): data for name, data in _files(record, partitions)}
    for path, data in paths.items():
        path.write_bytes(data)
    return tuple(map(str, paths))


def _files(record: LoweringRecord, partitions: Sequence[PartitionDetails]) -> Iterator[tuple[str, bytes]]:
    for name, program in record.stages.items():
        text = f"{program.graph}\n" + (f"{program.signature}\n" if program.signature else "")
        yield f"{STAGES.index(name) + 1}-{name}.txt", text.encode()
    for index, inside in enumerate(each.original_module for each in record.partitions):
        yield f"partition-{index}.txt", f"{inside.graph}\n{inside.graph_signature}\n".encode()
    for index, details in enumerate(partitions):
        yield from ((f"partition-{index}{ending}", data) for ending, data in details.files.items())
    if record.serialized:
        yield "program.pte", record.serialized.buffer
        yield from runtime.external_data(record.serialized).items()


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]", "_", text)
