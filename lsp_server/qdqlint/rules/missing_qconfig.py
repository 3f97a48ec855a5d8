"""A layer that could be quantized stayed in float, though nothing in your config excludes it.

    classifier stays in float (2.5 KB)

Libraries skip such a layer silently, which leaves the model larger and slower than you meant it to be. The
cause says why it was skipped. Give the layer a qconfig. If it should stay in float, exclude it in the config,
or add `# qdqlint: ignore[missing-qconfig]` to its line.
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
