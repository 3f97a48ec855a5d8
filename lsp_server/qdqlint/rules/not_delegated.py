"""The backend cannot take an op, so the lowering fails or leaves it to ExecuTorch's slow portable kernels.

    cumsum: XNNPACK leaves aten.cumsum.default on the CPU, which causes 1 more partition

An op in the middle of the model also splits it into partitions, with a trip to the CPU between them. The
cause is the partitioner's own reason, where it gives one. Quantize the layer, replace the op with one that
the backend has, or move it out of the model. Quantize and dequantize ops are not reported.

Under `XNNPACKQuantizer`, these configs are reported even if the script does not lower the model:

    features.2: XNNPACK cannot lower a convolution with 4-bit per-channel weights

| config | fix |
|---|---|
| 4-bit per-channel weights in a convolution. In a linear layer they lower. | int8 weights for those layers |
| Weight groups, but for 4-bit ones of a multiple of 32 in a dynamic linear layer. | the same |
| Dynamic quantization with per-tensor weights. | per-channel weights |
| Quantized weights with float inputs. | by hand: quantize the inputs dynamically |
| Static activations in uint8 or int16. | by hand: use int8 |

Other quantizers' configs are judged only by a lowering that the script makes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from qdqlint.report import Conversion, Lowering, Report
from qdqlint.report.backend_limits import limits_of
from qdqlint.report.lowering import OpOrigin, RejectedOp
from qdqlint.rules.finding import Cause, Finding, place_of
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import counted, listed
from qdqlint.settings import Settings

CODE = "not-delegated"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    yield from _rejected(report)
    for index, conversion in enumerate(report.conversions):
        yield from _foreseen(conversion, index, [each for each in report.lowerings if each.run == index])


def _rejected(report: Report) -> Iterator[Finding]:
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


def _foreseen(conversion: Conversion, index: int, lowerings: list[Lowering]) -> Iterator[Finding]:
    """A real lowering knows better: it may go to another backend, have run, or have named the layer."""
    to_xnnpack = [each for each in lowerings if each.backend == "XNNPACK"]
    has_failed = any(stage.failure for each in lowerings for stage in each.stages)
    if (lowerings and not to_xnnpack and not has_failed) or any(map(_has_run_whole, to_xnnpack)):
        return
    named = {op.site.layer for each in to_xnnpack if each.delegation for op in each.delegation.rejected}
    limits = [(layer, limit) for layer, limit in limits_of(conversion) if layer.fqn not in named]
    fix = _cure(conversion, index, {layer.fqn: limit.cure for layer, limit in limits if limit.cure})
    for layer, limit in limits:
        message, cause = (
            f"{layer.fqn}: XNNPACK cannot lower {limit.subject}",
            Cause("unsupported", limit.reason),
        )
        place, own_fix = place_of(layer, conversion), fix if limit.cure else None
        yield Finding(CODE, "warning", place, message, cause, index, layer.fqn, fix=own_fix)


def _has_run_whole(lowering: Lowering) -> bool:
    program, delegation = lowering.stage("serialized"), lowering.delegation
    return bool(program and program.ran_on and not program.failure and delegation and not delegation.rejected)


def _cure(conversion: Conversion, index: int, keys: dict[str, str]) -> SetConfig:
    """One fix for all the layers, since the model lowers only when none is left."""
    weighted = {layer.fqn for layer in conversion.layers if layer.weight_qparams}
    defaults = (set(each.taken) for each in conversion.overrides if each.scope == "global")
    is_for_all = weighted == keys.keys() and any(weighted <= taken for taken in defaults)
    if is_for_all and len(cures := set(keys.values())) == 1:
        return SetConfig(index, everywhere=tuple(cures))
    return SetConfig(index, {name: (key,) for name, key in keys.items()})
