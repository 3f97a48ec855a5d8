"""NaN or inf first appears in this layer.

    a: inf first appears here, in 12% of its output

The usual reason is overflow in float16, which ends at 65,504: a kernel may multiply by the integer weights
first, and apply their scale afterwards. Run the model in bfloat16 or float32, or keep the layer in float, as
the fix does. Where the config sets a compute dtype, the fix changes that instead. While such values reach the
output, its SQNR is −140 dB and `low-sqnr` is silent.

Values that the float model has too, such as a mask's −inf, do not count unless they fill its whole output.
An op between two layers is not watched, so what it makes is reported on the layer after it.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Conversion, Layer, Report
from qdqlint.report.layer import COMPUTE_DTYPE, FLOAT, NonFinite
from qdqlint.rules.finding import Cause, Finding, place_of
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import number, percent
from qdqlint.settings import Settings

CODE = "non-finite"

_FLOAT16_MAX = 65504
_AFTER_THE_LAYERS = "no layer puts them out, so a later op, such as a division or a logarithm, makes them"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        total, fault = conversion.output.total, conversion.calibration and conversion.calibration.fault
        layer = next((each for each in conversion.layers if each.non_finite), None)
        if layer and (found := layer.non_finite):
            message = (
                f"{layer.fqn}: {found.kind} first appears here, in {percent(found.fraction)} of its output"
            )
            place, fix = place_of(layer, conversion), _fix(conversion, index)
            cause, brief = _cause(layer, found), f"{found.kind} first appears here"
            yield Finding(CODE, "error", place, message, cause, index, layer.fqn, fix=fix, brief=brief)
        # The layers are searched only once all batches are in, which is when there is a fingerprint.
        elif total and total.is_non_finite and conversion.fingerprint and not fault:
            message = "the quantized model's output holds NaN or inf where the float model's does not"
            cause = Cause("unknown", _AFTER_THE_LAYERS)
            yield Finding(CODE, "error", conversion.location, message, cause, index)


def _makes_them_alone(layer: Layer) -> bool:
    return layer.local is not None and layer.local.is_non_finite


def _cause(layer: Layer, found: NonFinite) -> Cause:
    if found.float_peak is None:
        return Cause(
            "not-finite",
            f"the float model has such values here too, in {found.dtype}; quantization is not at fault",
        )
    in_float = f"the float layer's output stays within {number(found.float_peak)}"
    if layer.local and not _makes_them_alone(layer):
        return Cause(
            "inherited",
            f"{in_float}; the error of earlier layers leads to them, here or in an op just before",
        )
    if "float16" in (found.dtype, *(each.dtype for each in layer.input_qparams)):
        return Cause(
            "overflow",
            f"the quantized layer overflows float16, which ends at {number(_FLOAT16_MAX)}, while {in_float}",
        )
    return Cause("overflow", f"the quantized layer makes them in {found.dtype}, while {in_float}")


def _fix(conversion: Conversion, index: int) -> SetConfig | None:
    layers = [layer for layer in conversion.layers if layer.quantized and _makes_them_alone(layer)]
    if any(layer.candidate(COMPUTE_DTYPE) for layer in layers):
        return SetConfig(index, everywhere=(COMPUTE_DTYPE,))
    return SetConfig(index, {layer.fqn: (FLOAT,) for layer in layers}) if layers else None
