"""Conversions and layers in a few words, the same in the terminal, the editor and the notebook."""

from __future__ import annotations

from collections.abc import Iterable

from qdqlint.report import Conversion, Inputs, Layer, Output
from qdqlint.report.inventory import FloatOp, impact_by_op
from qdqlint.report.output_state import state_of
from qdqlint.rules.wording import counted, decibels, listed, number, percent, size, slices, times

FIGURES_HEADER = ("layer", "precision", "local SQNR", "propagated", "weight", "impact")
_MOST_OPS = 5
_NARROW = {f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)}
_MUCH_LARGER = 1.25
_NOTABLE_BYTES = 64 << 10
"""Names and headers alone make a tiny model's file several times its weights."""


def headline(conversion: Conversion) -> list[str]:
    packed, saved = conversion.weight_bytes, conversion.inventory.saved_bytes
    sizes = [f"{size(count)} {form}" for count, form in ((packed, "packed"), (saved, "saved")) if count]
    return [_output(conversion), *_predictions(conversion.output), _layer_count(conversion), *sizes]


def _output(conversion: Conversion) -> str:
    output = conversion.output
    match state_of(output):
        case "not-measured":
            if output.is_void:
                return "output not measured (the float model gives NaN or inf)"
            return "output not measured" + " (loaded from a checkpoint)" * conversion.history.is_loaded
        case "not-finite":
            return "output is NaN or inf"
        case "identical":
            return "output identical to float" + " (nothing was quantized)" * is_all_float(conversion)
        case "measured":
            return f"output {decibels(output.sqnr_db)}{_wiped(output) or _worst_part(output)}"


def is_all_float(conversion: Conversion) -> bool:
    return not any(layer.quantized for layer in conversion.layers)


def _predictions(output: Output) -> list[str]:
    parts = []
    if output.quantized_metric is not None and output.float_metric is not None:
        parts.append(f"metric {number(output.float_metric)} → {number(output.quantized_metric)}")
    if state_of(output) == "not-finite":  # NaN has a likeliest class too, and may agree by chance.
        return parts
    if not parts and output.top1_agreement is not None and output.next_token_agreement is None:
        parts.append(f"top-1 agreement {percent(output.top1_agreement)}")
    if output.converted_against_fake:
        parts.append(f"{decibels(output.converted_against_fake.sqnr_db)} against fake-quantized")
    if output.kl_divergence is not None:
        parts.append(f"KL divergence {number(output.kl_divergence)}")
    if output.perplexity is not None:
        both = filter(None, (output.float_perplexity, output.perplexity))
        parts.append(f"perplexity {' → '.join(map(_perplexity, both))}")
    if output.next_token_agreement is not None:
        parts.append(f"next-token top-1 agreement {percent(output.next_token_agreement)}")
    return parts


def _perplexity(value: float) -> str:
    return f"{value:.2f}" if value < 1000 else number(value)


def _layer_count(conversion: Conversion) -> str:
    """Every row of the table of layers counts, whether or not it has a weight."""
    if not (layers := conversion.layers):
        return "layers not measured" if conversion.history.is_loaded else "no layers found"
    return f"{sum(layer.quantized for layer in layers):,} of {counted(len(layers), 'layer')} quantized"


def loss_name(conversion: Conversion) -> str:
    """What each layer's impact is a share of."""
    if conversion.history.is_changed:  # Most of the output's error then comes from no layer.
        return "rounding error"
    return "KL divergence" if conversion.output.loss == "kl" else "output error"


def breakdown(conversion: Conversion) -> list[tuple[str, str]]:
    """What the headline has no room for, each with a label."""
    found = []
    if len(shares := impact_by_op(conversion.layers)) > 1:
        kinds = [f"{op} {percent(share)}" for op, share in shares.items()]
        found.append((f"{loss_name(conversion)} by op", _first_of(kinds)))
    if float_ops := conversion.inventory.float_ops:
        found.append(("in float between quantized layers", _first_of(map(_float_op, float_ops))))
    if text := _why_saved_is_larger(conversion):
        found.append(("saved size", text))
    return found


def _first_of(kinds: Iterable[str]) -> str:
    shown = list(kinds)
    return ", ".join(shown[:_MOST_OPS]) + f" and {len(shown) - _MOST_OPS} more" * (len(shown) > _MOST_OPS)


def _float_op(found: FloatOp) -> str:
    modules = listed([name for name in found.modules if name], 2)
    return found.op + f" ×{found.calls}" * (found.calls > 1) + f" (in {modules})" * bool(modules)


def _why_saved_is_larger(conversion: Conversion) -> str | None:
    packed, saved = conversion.weight_bytes, conversion.inventory.saved_bytes
    if not packed or not saved or saved < max(_MUCH_LARGER * packed, packed + _NOTABLE_BYTES):
        return None
    by_dtype = conversion.inventory.saved_by_dtype
    contents = listed([f"{size(count)} of {dtype}" for dtype, count in by_dtype.items()])
    text = f"{times(saved / packed)} the packed size, with {contents}"
    if unused := conversion.inventory.unused_bytes:
        text += f"; the graph does not use {size(unused)} of it"
    integers = by_dtype.get("int8", 0) + by_dtype.get("uint8", 0)
    quantized = [layer for layer in conversion.layers if layer.weight_qparams]
    narrow = {each.dtype for layer in quantized if (each := layer.weight_qparams) and each.dtype in _NARROW}
    if narrow and integers > sum(layer.weight_bytes for layer in quantized):
        text += f"; each {' or '.join(sorted(narrow))} weight takes a whole byte until a backend packs it"
    return text


def _wiped(output: Output) -> str:
    return f" (wiped out: {listed([*map(slices, output.wiped)], 2)})" * bool(output.wiped)


def _worst_part(output: Output) -> str:
    name = output.hidden_part
    return f" ({decibels(output.parts[name].sqnr_db)} in {name})" if name else ""


def describe_comparison(conversion: Conversion) -> str:
    """The inputs of the headline, and those of the layers where they are others."""
    inputs, called = describe_inputs(conversion.inputs), conversion.history.called_batches
    if not called or called == conversion.inputs.batches == conversion.inputs.held_out:
        return inputs
    calls = f"compared on {counted(called, 'call')} by the script"
    return f"output {calls}, layers {inputs}" if conversion.inputs.batches else calls


def describe_inputs(inputs: Inputs) -> str:
    batches = counted(inputs.batches, "batch", "batches")
    if inputs.origin != "script":
        return {
            "example": "compared on the example inputs",
            "setting": f"compared on {batches} from the `inputs` setting",
            "argument": f"compared on {batches}",
            "none": "no inputs to compare on",
        }[inputs.origin]
    which = f"{inputs.held_out} not used for calibration" if inputs.held_out else "all used for calibration"
    return f"compared on {'a sample of ' * inputs.sampled}{batches}" + f", {which}" * bool(inputs.calibrated)


def by_impact(layer: Layer) -> float:
    """A sort key that puts the worst layer first."""
    return -(layer.impact or 0.0)


def precision(layer: Layer) -> str:
    if not layer.quantized:
        return "float"
    first = layer.weight_qparams or next(iter(layer.input_qparams), layer.output_qparams)
    is_dynamic = layer.weight_qparams is not None and any(each.dynamic for each in layer.input_qparams)
    return (first.label if first else "quantized") + " dynamic" * is_dynamic


def figures_header(conversions: Iterable[Conversion]) -> tuple[str, ...]:
    """For a table of layers of these conversions."""
    is_of_kl = all(conversion.output.loss == "kl" for conversion in conversions)
    return (*FIGURES_HEADER[:-1], "share of KL") if is_of_kl else FIGURES_HEADER


def figures_of(layer: Layer) -> tuple[str, ...]:
    """The cells under `FIGURES_HEADER`, after the name."""
    sqnrs = (layer.local_sqnr_db, layer.propagated_sqnr_db, layer.weight_sqnr_db)
    return precision(layer), *map(decibels, sqnrs), percent(layer.impact)
