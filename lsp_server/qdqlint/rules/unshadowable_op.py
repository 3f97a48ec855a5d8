"""This op cannot be compared with its float version in isolation, so it has no local SQNR.

    randn_like cannot be compared in isolation

The op is random, has a shape that depends on the data, changes a buffer, is control flow, or is opaque, as a
custom op is. You need not change anything, but `low-sqnr` may miss error that arises there. The cause says
what is still measured. Only flows that have a graph, PT2E and FX, report this.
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
                place = place_of(layer, conversion)
                yield Finding(CODE, "information", place, message, cause, index, layer.fqn)
