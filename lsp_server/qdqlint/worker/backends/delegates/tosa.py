"""Reads a TOSA flatbuffer."""

from __future__ import annotations

import importlib
import importlib.resources
import tempfile
from pathlib import Path
from typing import Any

from qdqlint.worker.backends.isolation import UnavailableError


def contents(flatbuffer: bytes) -> tuple[list[str], list[str]]:
    """The name of each operator, and the dtype of each tensor."""
    blocks = [block for region in _items(_graph(flatbuffer), "Regions") for block in _items(region, "Blocks")]
    operators, dtypes = _names("Op"), _names("DType")
    return (
        [operators[operator.Op()] for block in blocks for operator in _items(block, "Operators")],
        [dtypes[tensor.Type()] for block in blocks for tensor in _items(block, "Tensors")],
    )


def as_json(flatbuffer: bytes) -> bytes:
    version = _graph(flatbuffer).Version()
    schemas = importlib.resources.files("executorch.backends.arm.tosa.schemas")
    schema = schemas / f"tosa_{version._Major()}.{version._Minor()}.fbs"
    run_flatc = importlib.import_module("executorch.exir._serialize._flatbuffer")._run_flatc
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.tosa")
        graph.write_bytes(flatbuffer)
        run_flatc(["--json", "--strict-json", "--raw-binary", "-o", folder, str(schema), "--", str(graph)])
        return graph.with_suffix(".json").read_bytes()


def _generated(name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"tosa.{name}"), name)
    except ImportError as error:
        raise UnavailableError(f"The TOSA is not counted, since `tosa-tools` is missing: {error}") from None


def _graph(flatbuffer: bytes) -> Any:
    return _generated("TosaGraph").GetRootAs(flatbuffer)


def _names(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(_generated(enum)).items() if name.isupper()}


def _items(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(index) for index in range(getattr(table, f"{vector}Length")())]
