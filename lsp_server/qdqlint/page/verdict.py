"""What is wrong with a conversion, or that nothing is, in a heading and a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qdqlint.fixes.model_fixes import is_poor
from qdqlint.report import Conversion
from qdqlint.report.output_state import state_of
from qdqlint.rules import low_sqnr
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import by_impact, headline, is_all_float, loss_name
from qdqlint.rules.wording import capitalized, counted, decibels, number, percent


@dataclass(frozen=True)
class Verdict:
    tone: Literal["error", "warning", "good"]
    heading: str
    detail: str


def verdict_of(conversion: Conversion, findings: Sequence[Finding], threshold_db: float) -> Verdict:
    """`findings` are the conversion's, worst first."""
    state, quality = state_of(conversion.output), _quality(conversion, threshold_db)
    if problems := [each for each in findings if each.severity in ("error", "warning")]:
        return Verdict("error" if problems[0].severity == "error" else "warning", _heading(problems), quality)
    if state in ("not-finite", "not-measured") or (is_all_float(conversion) and state == "identical"):
        tone: Literal["error", "warning"] = "error" if state == "not-finite" else "warning"
        doubt = "There is no warning, but that does not show that the model is well quantized."
        return Verdict(tone, capitalized(headline(conversion)[0]), doubt)
    if state == "measured" and is_poor(conversion, threshold_db):
        heading = "The output is poor, but no single layer is to blame"
        return Verdict("warning", heading, f"{quality} {_largest_share(conversion)}".strip())
    return Verdict("good", "No problem found", quality)


def _heading(problems: Sequence[Finding]) -> str:
    worst = problems[0]
    if worst.code != low_sqnr.CODE or worst.fix:
        return worst.message
    others = len({each.layer for each in problems if each.code == low_sqnr.CODE}) - 1
    return f"Quantization hurts {worst.layer}" + f" and {counted(others, 'other layer')}" * bool(others)


def _quality(conversion: Conversion, threshold_db: float) -> str:
    output = conversion.output
    if state_of(output) != "measured":
        return f"{capitalized(headline(conversion)[0])}."
    if output.loss == "kl" and output.kl_divergence is not None:
        text = (
            f"Its predictions are at a KL divergence of {number(output.kl_divergence)} from the float model's"
        )
        if output.next_token_agreement is None:
            return f"{text}."
        return f"{text}, and {percent(1 - output.next_token_agreement)} of the likeliest next tokens change."
    side = "under" if is_poor(conversion, threshold_db) else "over"
    text = f"The output is at {decibels(output.sqnr_db)}, {side} the threshold of {threshold_db:g} dB"
    return text + (", but a part of it is wiped out." if output.wiped else ".")


def _largest_share(conversion: Conversion) -> str:
    worst = min(conversion.layers, key=by_impact, default=None)
    if not (worst and worst.impact):
        return ""
    return f"The largest share of the {loss_name(conversion)} is {percent(worst.impact)}, in {worst.fqn}."
