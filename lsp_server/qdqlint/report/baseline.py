"""The figures of a saved JSON report that a later run is held against."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from qdqlint.report.figures import EXACT_DB
from qdqlint.report.json_form import SCHEMA
from qdqlint.report.serialization import MalformedError, from_plain


@dataclass(frozen=True, slots=True)
class BaselineConversion:
    """One conversion of the saved report: the SQNR of its output, and of each layer by name."""

    sqnr_db: float | None
    layers: dict[str, float]


def read_baseline(data: bytes) -> tuple[BaselineConversion, ...]:
    """Bytes, since PowerShell saves a command's output as UTF-16."""
    try:
        document = json.loads(data, parse_constant=_refuse)
        if document["schema"] != SCHEMA:
            raise MalformedError(f"it has schema {document['schema']!r}, and this release reads {SCHEMA}")
        if not document["runs"]:
            raise MalformedError("it holds no conversion")
        return tuple(_conversion(each) for each in document["runs"])
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise MalformedError(f"it is not the output of `check --format json` ({error!r})") from None


def _refuse(constant: str) -> None:
    """Nothing is worse than NaN, so every run would pass."""
    raise MalformedError(f"it holds {constant}, which `check --format json` never writes")


def _conversion(saved: Any) -> BaselineConversion:
    layers = {}
    for layer in saved["layers"]:
        # As `Layer.own_sqnr_db`. A local figure that is not finite is null, and the weight's is no stand-in.
        figure = layer["local_sqnr_db"]
        if figure is None and not layer.get("local"):
            figure = layer["weight_sqnr_db"]
            if figure is None and not (layer["quantized"] or layer.get("weight")):
                figure = EXACT_DB
        if figure is not None:
            layers[layer["fqn"]] = figure
    return from_plain(BaselineConversion, {"sqnr_db": saved["output"]["sqnr_db"], "layers": layers})
