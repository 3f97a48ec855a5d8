"""A layer that could be quantized stayed in float, though nothing in the config excludes it.

The libraries skip such a layer without a word, and the model is larger and slower than intended. The cause
says why it was skipped. To keep a layer in float on purpose, exclude it in the config, or silence its line.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Cause, Finding, place_of
from qdqlint.rules.wording import size
from qdqlint.settings import Settings

CODE = "missing-qconfig"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        for layer in conversion.layers:
            if layer.left_in_float:
                state = "in some of its calls" if layer.quantized else f"({size(layer.weight_bytes)})"
                message = f"{layer.fqn} stays in float {state}"
                cause = Cause("not-quantized", layer.left_in_float)
                yield Finding(CODE, "warning", place_of(layer, conversion), message, cause, index, layer.fqn)
