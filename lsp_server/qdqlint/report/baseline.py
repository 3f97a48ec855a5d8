"""The figures of a saved JSON report that a later run is held against."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from qdqlint.report.figures import EXACT_DB
from qdqlint.report.json_form import SCHEMA
from qdqlint.report.plain import MalformedError, from_plain


@dataclass(frozen=True, slots=True)
class BaselineRun:
    sqnr_db: float | None
    layers: dict[str, float]


def read_baseline(data: bytes) -> tuple[BaselineRun, ...]:
    """Bytes, since PowerShell saves a command's output as UTF-16."""
    try:
        document = json.loads(data)
        if document["schema"] != SCHEMA:
            raise MalformedError(f"it has schema {document['schema']!r}, and this release reads {SCHEMA}")
        if not document["runs"]:
            raise MalformedError("it holds no conversion")
        return tuple(_run(run) for run in document["runs"])
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError) as error:
        raise MalformedError(f"it is not the output of `check --format json` ({error!r})") from None


def _run(run: Any) -> BaselineRun:
    layers = {}
    for layer in run["layers"]:
        figures = (layer["local_sqnr_db"], layer["weight_sqnr_db"], None if layer["quantized"] else EXACT_DB)
        if known := [figure for figure in figures if figure is not None]:
            layers[layer["fqn"]] = known[0]
    return from_plain(BaselineRun, {"sqnr_db": run["output"]["sqnr_db"], "layers": layers})
