"""The backend left an op to the CPU, where it runs on ExecuTorch's slow portable kernels.

    cumsum: XNNPACK leaves aten.cumsum.default on the CPU, which causes 1 more partition

An op in the middle of the model also splits it into partitions, with a trip to the CPU between them. The
cause is the partitioner's own reason, where it gives one. Quantize the layer, replace the op with one that
the backend has, or move it out of the model. Quantize and dequantize ops are not reported.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from qdqlint.report import Lowering, Report
from qdqlint.report.lowering import OpOrigin, RejectedOp
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import counted, listed
from qdqlint.settings import Settings

CODE = "not-delegated"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for lowering in report.lowerings:
        # An integer backend rejects all of a float program, which has one cause and its own finding.
        if not lowering.delegation or lowering.float_of_run is not None:
            continue
        by_site: dict[OpOrigin, list[RejectedOp]] = defaultdict(list)
        for op in lowering.delegation.rejected:
            by_site[op.site].append(op)
        for site, ops in by_site.items():
            extra = max(op.extra_partitions for op in ops)
            names = listed(list(dict.fromkeys(op.op for op in ops)))
            cost = f", which causes {counted(extra, 'more partition')}" * bool(extra)
            message = f"{site.layer}: {lowering.destination} leaves {names} on the CPU{cost}"
            place, cause = site.location or lowering.location, _cause(ops, lowering)
            yield Finding(CODE, "warning", place, message, cause, lowering.run, site.layer, extra)


def _cause(ops: list[RejectedOp], lowering: Lowering) -> Cause:
    reasons = list(dict.fromkeys(" ".join(op.reason.split()).rstrip(".") for op in ops if op.reason))
    if reasons:
        return Cause("rejected", "; ".join(reasons[:3]))
    return Cause("unsupported", f"{lowering.backend}'s partitioner did not take it, and gave no reason")
