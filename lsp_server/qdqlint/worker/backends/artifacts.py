"""Writes the artifacts of one lowering."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from qdqlint.report.lowering import STAGES, Lowering, StageName
from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.delegates.backend import PartitionDetails
from qdqlint.worker.backends.lowering_record import LoweringRecord, StageProgram


def artifacts_of(
    record: LoweringRecord, stages: Mapping[StageName, StageProgram], partitions: Sequence[PartitionDetails]
) -> dict[str, bytes]:
    files = {}
    for name, stage in stages.items():
        signature = stage.program.signature
        text = f"{stage.program.graph}\n" + (f"{signature}\n" if signature else "")
        files[f"{STAGES.index(name) + 1}-{name}.txt"] = text.encode()
    for index, partition in enumerate(record.partitions):
        inside = partition.original_module
        files[f"partition-{index}.txt"] = f"{inside.graph}\n{inside.graph_signature}\n".encode()
    for index, details in enumerate(partitions):
        files.update((f"partition-{index}{ending}", data) for ending, data in details.files.items())
    if record.serialized:
        files |= {"program.pte": record.serialized.buffer, **runtime.external_data(record.serialized)}
    return files


def write(root: str, number: int, lowering: Lowering, files: Mapping[str, bytes]) -> tuple[str, ...]:
    method = lowering.method if lowering.method != "forward" else ""
    words = (str(number), lowering.model, method, lowering.target or lowering.backend)
    folder = Path(root, _file_name("-".join(filter(None, words))))
    folder.mkdir(parents=True, exist_ok=True)
    paths = {folder / _file_name(name): data for name, data in files.items()}
    for path, data in paths.items():
        path.write_bytes(data)
    return tuple(map(str, paths))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]", "_", text)
