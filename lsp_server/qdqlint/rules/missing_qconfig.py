"""A layer that could be quantized stayed in float, though nothing in your config excludes it.

    classifier stays in float (2.5 KB)

Libraries skip such a layer silently, which leaves the model larger and slower than you meant it to be. The
cause says why it was skipped. Give the layer a qconfig. If it should stay in float, exclude it in the config,
or add `# qdqlint: ignore[missing-qconfig]` to its line.

A `filter_fn` is your own choice. It is reported, once and as information, only if it leaves most weights of a
kind that it selects in float, even without the largest such layer, which may be a head. If the function reads
the layer's name, only the layers whose width the group size does not divide count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from qdqlint.report import Conversion, Report
from qdqlint.report.layer import FilteredOut
from qdqlint.rules.finding import Cause, Finding, place_of
from qdqlint.rules.wording import listed, percent, size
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
        yield from _filters(conversion, index)


def _filters(conversion: Conversion, index: int) -> Iterator[Finding]:
    groups: dict[tuple[int, str], dict[str, FilteredOut]] = defaultdict(dict)
    for layer in conversion.layers:
        if (found := layer.filtered_out) and (found.misfit_group_size or not found.by_name):
            groups[found.override, layer.op][layer.fqn] = found
    for (override, op), left in groups.items():
        shares = [each.share for each in left.values()]
        share, head = sum(shares), max(shares)
        if share - head > (1 - head) / 2:
            message = f"`filter_fn` leaves {percent(share)} of the {op} weights in float: {listed([*left])}"
            place = conversion.overrides[override].location or conversion.location
            yield Finding(CODE, "information", place, message, _why_filtered(left), index)


def _why_filtered(left: dict[str, FilteredOut]) -> Cause:
    misfits = {name: each for name, each in left.items() if each.misfit_group_size}
    if not misfits:
        return Cause("filtered-out", "it returns False for them; widen it if they should be quantized")
    group = next(iter(misfits.values())).misfit_group_size
    widths = listed([str(width) for width in sorted({each.width for each in misfits.values()})])
    whose = "their width" if len(misfits) == len(left) else f"the width of {listed([*misfits])}"
    return Cause(
        "filtered-out", f"the group size {group} does not divide {whose} ({widths}); choose one that does"
    )
