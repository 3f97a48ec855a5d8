"""The figures of the model's output."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from qdqlint.report.figures import Error, sqnr_db

Loss = Literal["squared-error", "kl"]
GOOD_TOTAL_DB = 15.0
"""Under it, no part of an output is looked for as wiped out, since any may be."""
POOR_KL = 0.05
"""Over it, a language model is poor whatever its SQNR, which a common offset of the logits inflates."""
_HIDDEN_DB = 2.0


@dataclass(frozen=True, slots=True)
class WipedSlices:
    """A part of a model output that is lost although the total looks good."""

    output: str
    dim: int | None
    """None where the whole of this output is lost."""
    indices: tuple[int, ...]
    sqnr_db: float


@dataclass(frozen=True, slots=True)
class Output:
    """The quantized model's output against the float model's, in `total` and for each tensor in `parts`."""

    total: Error | None = None
    parts: dict[str, Error] = field(default_factory=dict)
    wiped: tuple[WipedSlices, ...] = ()
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    """Of a language model: KL(float ‖ quantized) of the next token, in nats, averaged over positions."""
    next_token_agreement: float | None = None
    perplexity: float | None = None
    """Of the quantized model, on the compared tokens."""
    float_perplexity: float | None = None
    loss: Loss = "squared-error"
    """What each layer's impact is a share of."""
    float_metric: float | None = None
    quantized_metric: float | None = None
    converted_against_fake: Error | None = None
    """Under QAT, the converted model against the fake-quantized one that was trained."""
    fake_against_float: Error | None = None
    is_void: bool = False
    """Whether the float model's own output is NaN or inf throughout."""

    @property
    def sqnr_db(self) -> float | None:
        return self.total.sqnr_db if self.total else None

    @property
    def has_a_good_total(self) -> bool:
        return self.sqnr_db is not None and self.sqnr_db >= GOOD_TOTAL_DB

    @property
    def hidden_part(self) -> str | None:
        """The worst output, if it hardly counts in the total, as boxes do beside logits."""
        name = min(self.parts, key=lambda each: self.parts[each].sqnr_db, default=None)
        is_hidden = name and self.total and self.parts[name].sqnr_db <= self.total.sqnr_db - _HIDDEN_DB
        return name if is_hidden else None

    @property
    def quality_db(self) -> float | None:
        """`loss` in dB, where higher is better, so that a gain means the same for both losses."""
        if self.loss == "kl" and self.kl_divergence is not None:
            return sqnr_db(1, self.kl_divergence)
        return self.sqnr_db
