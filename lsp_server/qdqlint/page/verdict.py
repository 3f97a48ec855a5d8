"""What is wrong with a conversion, or that nothing is, in a heading and a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from qdqlint.fixes.poor_figures import is_poor, poor_figure
from qdqlint.report import Conversion
from qdqlint.report.output_state import state_of
from qdqlint.rules import low_sqnr
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import by_impact, headline, is_all_float, loss_name
from qdqlint.rules.wording import capitalized, counted, decibels, number, percent

_Tone = Literal["error", "warning", "good"]

_MOST = 0.5
"""The share of the loss that flagged layers must make, for the verdict to be about them."""


@dataclass(frozen=True)
class Verdict:
    """What the page says first."""

    tone: _Tone
    heading: str
    detail: str


def verdict_of(conversion: Conversion, findings: Sequence[Finding], threshold_db: float) -> Verdict:
    """`findings` are the conversion's, worst first."""
    state, quality = state_of(conversion.output), _quality(conversion, threshold_db)
    problems = [each for each in findings if each.severity in ("error", "warning")]
    is_error = state == "not-finite" or any(each.severity == "error" for each in problems)
    tone: _Tone = "error" if is_error else "warning"
    if problems and (problems[0].code != low_sqnr.CODE or problems[0].fix or not problems[0].layer):
        return Verdict(tone, problems[0].message, quality)
    hurt = list(dict.fromkeys(each.layer for each in problems if each.code == low_sqnr.CODE))
    if state == "measured" and is_poor(conversion, threshold_db) and not _explain_the_loss(conversion, hurt):
        return Verdict(tone, *_blame_by_impact(conversion, quality))
    if hurt:
        others = f" and {counted(len(hurt) - 1, 'other layer')}" * (len(hurt) > 1)
        return Verdict(tone, f"Quantization hurts {hurt[0]}{others}", quality)
    if state in ("not-finite", "not-measured") or (state == "identical" and is_all_float(conversion)):
        doubt = "There is no warning, but that does not show that the model is well quantized."
        return Verdict(tone, capitalized(headline(conversion)[0]), doubt)
    if found := poor_figure(conversion, threshold_db):
        return Verdict(tone, f"The {found.figure} is {found.bound}", quality)
    return Verdict("good", "No problem found", quality)


def _explain_the_loss(conversion: Conversion, names: Sequence[str | None]) -> bool:
    by_name = conversion.layers_by_name()
    layers = [by_name[name] for name in names if name in by_name]
    return any(x.wipes or x.impact is None for x in layers) or sum(x.impact or 0.0 for x in layers) >= _MOST


def _quality(conversion: Conversion, threshold_db: float) -> str:
    output = conversion.output
    if state_of(output) != "measured":
        return f"{capitalized(headline(conversion)[0])}."
    if output.loss == "kl" and output.kl_divergence is not None:
        text = f"The KL divergence from the float model is {number(output.kl_divergence)}"
        if output.next_token_agreement is None:
            return f"{text}."
        return f"{text}, and {percent(1 - output.next_token_agreement)} of the likeliest next tokens change."
    side = "under" if is_poor(conversion, threshold_db) else "over"
    text = f"The output is at {decibels(output.sqnr_db)}, {side} the threshold of {threshold_db:g} dB"
    return text + (", but a part of it is wiped out." if output.wiped else ".")


def _blame_by_impact(conversion: Conversion, quality: str) -> tuple[str, str]:
    """The heading and the detail for a poor output that the warnings do not explain."""
    layers, loss = sorted(conversion.layers, key=by_impact), loss_name(conversion)
    totals = accumulate(layer.impact or 0.0 for layer in layers)
    count = next((count for count, total in enumerate(totals, 1) if total >= _MOST), None)
    if count == 1:
        share = f"This layer makes {percent(layers[0].impact)} of the {loss}."
        return f"Quantization hurts {layers[0].fqn}", f"{quality} {share}"
    if count:
        largest = f"{layers[0].fqn} has the largest share, {percent(layers[0].impact)}"
        quality += f" It takes {count:,} layers to make up half of the {loss}; {largest}."
    return "Quantization hurts the model as a whole", quality
