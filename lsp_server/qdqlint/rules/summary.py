"""Conversions and layers in a few words, the same in the terminal, the editor and the notebook."""

from __future__ import annotations

from qdqlint.report import Conversion, Inputs, Layer, Output
from qdqlint.rules.wording import counted, decibels, number, percent, size

FIGURES_HEADER = ("layer", "precision", "local SQNR", "propagated", "weight", "impact")
_HIDDEN_DB = 2.0


def headline(conversion: Conversion) -> list[str]:
    output = conversion.output
    weighted = [layer for layer in conversion.layers if layer.weight_bytes]
    measured = f"{decibels(output.sqnr_db)}{_worst_part(output)}" if output.total else "not measured"
    parts = [f"output {measured}"]
    if output.quantized_metric is not None and output.float_metric is not None:
        parts.append(f"metric {number(output.float_metric)} → {number(output.quantized_metric)}")
    elif output.top1_agreement is not None:
        parts.append(f"top-1 agreement {percent(output.top1_agreement)}")
    if output.converted_against_fake:
        parts.append(f"{decibels(output.converted_against_fake.sqnr_db)} against fake-quantized")
    if output.kl_divergence is not None:
        parts.append(f"KL divergence {number(output.kl_divergence)}")
        parts.append(f"next-token agreement {percent(output.next_token_agreement)}")
    quantized = sum(layer.quantized for layer in weighted)
    parts.append(f"{quantized:,} of {counted(len(weighted), 'layer')} quantized")
    return [*parts, size(conversion.weight_bytes)]


def _worst_part(output: Output) -> str:
    """An output of small values, such as boxes beside logits, hardly counts in the total."""
    name = min(output.parts, key=lambda each: output.parts[each].sqnr_db, default=None)
    if name is None or output.total is None or output.parts[name].sqnr_db > output.total.sqnr_db - _HIDDEN_DB:
        return ""
    return f" ({decibels(output.parts[name].sqnr_db)} in {name})"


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


def figures_of(layer: Layer) -> tuple[str, ...]:
    """The cells under `FIGURES_HEADER`, after the name."""
    sqnrs = (layer.local_sqnr_db, layer.propagated_sqnr_db, layer.weight_sqnr_db)
    return precision(layer), *map(decibels, sqnrs), percent(layer.impact)
