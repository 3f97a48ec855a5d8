"""Quantization hurts this layer, or the model's output through this layer.

    blocks.1.expand: 16.5 dB, 96% of the output error

A layer is reported if its own SQNR is under `sqnr-threshold-db`, if it alone takes the output under that
threshold, or if it wipes out a part of the output. In a language model it is also reported if it alone gives
a KL divergence over 0.05, or ten times that for each 10 dB that the threshold is under 20. Error from earlier
layers does not count. Apply one of the offered fixes, which give the layer another qconfig. A low SQNR is
only a hint where the layer's share of the output error is under `negligible-impact`, or where repairs have
brought the output over the threshold, since a repaired layer differs on purpose to make up for others. The
cause is one of these:

| `cause_kind` | evidence |
|---|---|
| `weight-range` | The weight has one scale, and one of its channels is at least 4× the median. |
| `weight-outliers` | The largest weight is at least 8× what 99% of the weights need. |
| `activation-channels` | One activation channel is typically at least 8× the median one. |
| `activation-outliers` | The range is at least 8× what 99% of the values need. |
| `clipping` | Values outside the calibrated range make at least half of the tensor's error. |
| `mixed-ranges` | The inputs of a `cat`, `stack`, `add` or `sub` differ at least 8× in range. |
| `mask-constant` | The tensor holds an infinity, or a constant of −9,000 or less far below the rest. |
| `shared-observer` | Another layer or call on the same observer makes the range at least 4× too wide. |
| `unfused-norm` | Rounding before the next batch norm costs at least 6 dB more than rounding after it. |
| `kernel-saturation` | The kernel saturates on this CPU, and at least doubles the layer's error. |
| `kernel-mismatch` | For another reason, torch's kernel makes at least 4× the error of exact arithmetic. |
| `ignored-mode` | An `EmbeddingBag` is far less exact than its weight, since torch's kernel only sums. |
| `bare-op` | In eager mode, an op such as `torch.cat` harms the layer's input. Its line is reported. |
| `tied-weight` | The config does not quantize the layer, but one that shares its weight. |
| `default-dropped` | Your skip list replaces the default one, which has the layer. Any SQNR is reported. |
| `weight-format` | The weight is in bitsandbytes' FP4, and none of the above holds. NF4 has the same size. |
| `unexplained-error` | The output is 15 dB worse than all layers explain. It is reported where that starts. |
| `unknown` | None of these holds for a tensor that makes at least a fifth of the layer's error. |

Only one cause is named. Where under 1% of the values are clipped, any other cause comes before `clipping`.
This rule is silent while the output holds NaN or inf, which is `non-finite`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qdqlint.report import Conversion, Layer, Output, Report
from qdqlint.report.figures import noise_ratio
from qdqlint.report.layer import FLOAT, REDUCE_RANGE
from qdqlint.report.output import POOR_KL
from qdqlint.rules.causes import BARE_OP, SATURATION, cause_of
from qdqlint.rules.finding import Cause, Finding, Severity, place_of
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.unexplained_error import unexplained_error
from qdqlint.rules.wording import decibels, listed, number, percent, slices
from qdqlint.settings import Settings

CODE = "low-sqnr"
_USUAL_THRESHOLD_DB = 20.0


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    threshold = settings.sqnr_threshold_db
    for index, conversion in enumerate(report.conversions):
        output = conversion.output
        if (conversion.calibration and conversion.calibration.fault) or (
            output.total and output.total.is_non_finite
        ):
            continue
        findings = list(_of_layers(conversion, index, settings))
        yield from findings
        if not any(each.is_serious for each in findings) and (
            found := unexplained_error(conversion, threshold)
        ):
            yield _unexplained(*found, conversion, index)


def _unexplained(layer: Layer, cause: Cause, conversion: Conversion, index: int) -> Finding:
    """It names no layer to fix, since no qconfig is at fault."""
    message = f"the error grows to {decibels(layer.propagated_sqnr_db)} at {layer.fqn} or just ahead of it"
    return Finding(CODE, "warning", place_of(layer, conversion), message, cause, index, harm=1.0)


def _of_layers(conversion: Conversion, index: int, settings: Settings) -> Iterator[Finding]:
    output, threshold = conversion.output, settings.sqnr_threshold_db
    layers = conversion.layers_by_name()
    is_repaired = bool(conversion.repairs.applied) and (output.sqnr_db or 0.0) >= threshold
    for layer in conversion.own_layers:
        if layer.quantized_unasked:
            yield _unasked(layer, layer.quantized_unasked, conversion, index)
            continue
        own_db = layer.local_sqnr_db if conversion.inputs.batches else layer.weight_sqnr_db
        harm_alone = _harm_alone(layer, threshold)
        breaks_output = harm_alone is not None
        is_low = own_db is not None and own_db < threshold and not _only_passes_on(layer)
        if layer.non_finite or not (is_low or breaks_output or layer.wipes):
            continue
        negligible = layer.impact is not None and layer.impact < settings.negligible_impact
        matters = bool(layer.wipes or ((breaks_output or not negligible) and not is_repaired))
        severity: Severity = "warning" if matters else "hint"
        told = None if is_low else harm_alone
        message = _message(layer, output, told)
        cause, place = cause_of(layer, conversion, layers, matters), place_of(layer, conversion)
        if cause.kind == BARE_OP and layer.clipped_by:
            place = layer.clipped_by.location or place
        harm = (layer.impact or 0.0) + len(layer.wipes)
        fix = SetConfig(index, {layer.fqn: (REDUCE_RANGE,)}) if cause.kind == SATURATION and matters else None
        finding = Finding(CODE, severity, place, message, cause, index, layer.fqn, harm, fix=fix)
        yield replace(finding, brief=_brief(layer, told), victims=_victims(layer, layers, threshold))


def _unasked(layer: Layer, reason: str, conversion: Conversion, index: int) -> Finding:
    """It is reported on the config, which is where the mistake is, and ahead of other layers there."""
    message = f"{layer.fqn} is quantized unasked"
    if layer.local or layer.weight:
        message += _message(layer, conversion.output, None).removeprefix(layer.fqn)
    place = (conversion.config and conversion.config.built) or conversion.location
    cause, harm = Cause("default-dropped", reason), 1 + (layer.impact or 0.0)
    fix = SetConfig(index, {layer.fqn: (FLOAT,)})
    return Finding(
        CODE, "warning", place, message, cause, index, layer.fqn, harm, fix=fix, brief="quantized unasked"
    )


def _only_passes_on(layer: Layer) -> bool:
    return layer.impact == 0 and not layer.weight_qparams and all(each.producer for each in layer.evidence)


def _harm_alone(layer: Layer, threshold_db: float) -> tuple[str, str] | None:
    """The figure that the layer alone takes past its limit, and its value."""
    if layer.alone_sqnr_db is not None and layer.alone_sqnr_db < threshold_db:
        return "the output", decibels(layer.alone_sqnr_db)
    most_kl = POOR_KL * max(1.0, noise_ratio(threshold_db - _USUAL_THRESHOLD_DB))
    return ("the KL divergence", number(kl)) if (kl := layer.alone_kl or 0.0) > most_kl else None


def _message(layer: Layer, output: Output, harm_alone: tuple[str, str] | None) -> str:
    """`harm_alone` is told where the layer's own figure is not low."""
    if layer.wipes:
        lost = (f"{slices(each)} ({decibels(each.sqnr_db)} there)" for each in layer.wipes)
        return f"{layer.fqn}: wipes out {' and '.join(lost)}"
    parts = [decibels(layer.local_sqnr_db)] if layer.local else []
    if not (layer.local or harm_alone):
        parts.append(f"{decibels(layer.weight_sqnr_db)} in its weight")
    if layer.impact is not None:
        loss = "KL divergence" if output.loss == "kl" else "output error"
        parts.append(f"{percent(layer.impact)} of the {loss}")
    if harm_alone:
        figure, value = harm_alone
        estimated = "" if layer.alone_is_exact else "an estimated "
        parts.append(f"and alone takes {figure} to {estimated}{value}")
    return f"{layer.fqn}: {', '.join(parts)}"


def _brief(layer: Layer, harm_alone: tuple[str, str] | None) -> str | None:
    if layer.wipes:
        return f"wipes out {listed([*map(slices, layer.wipes)], 1)}"
    estimated = "" if layer.alone_is_exact else "about "
    return f"alone takes {harm_alone[0]} to {estimated}{harm_alone[1]}" if harm_alone else None


def _victims(layer: Layer, layers: Mapping[str, Layer], threshold_db: float) -> tuple[str, ...]:
    """Those whose small values are lost in the range of the observer that they share with it."""
    names = (name for each in layer.evidence if layer.wipes for name in each.shared_with)
    figures = {name: layers[name].local_sqnr_db for name in names if name != layer.fqn}
    return tuple(name for name, db in figures.items() if db is not None and db < threshold_db)
