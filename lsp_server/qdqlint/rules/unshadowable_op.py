"""This op cannot be run on its own beside its float twin, so it has no local SQNR.

That holds for an op that is random, has a data-dependent shape, changes a buffer, is control flow, or is
opaque (a custom op, or a block that export keeps whole). The message says what is measured all the same.
`add`, `mul`, `cat` and `stack` are compared like any other layer.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Cause, Finding, place_of
from qdqlint.settings import Settings

CODE = "unshadowable-op"

_WHY = {
    "random": "it is random; both models get the same draws, so its noise does not count as error",
    "data-dependent shape": (
        "its shape depends on the data; what follows it has local figures, but no propagated ones, "
        "and is left out of the output SQNR"
    ),
    "stateful": "it changes a buffer; every batch starts from the same state, and the rest is measured",
    "control flow": "it is control flow; the layers around it are measured, but not those inside",
    "opaque": "it is opaque; the layers around it are measured, but not what it does inside",
}


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        for layer in conversion.layers:
            if layer.obstacle:
                message = f"{layer.fqn} cannot be compared in isolation"
                cause = Cause(layer.obstacle.replace(" ", "-"), _WHY[layer.obstacle])
                yield Finding(
                    CODE, "information", place_of(layer, conversion), message, cause, index, layer.fqn
                )
