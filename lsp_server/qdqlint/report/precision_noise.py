"""How far a model in half precision is from itself, which no format for its weights can undercut."""

from __future__ import annotations

from dataclasses import dataclass

from qdqlint.report.figures import sqnr_db
from qdqlint.report.output import Loss, Output

_NEAR_DB = 6.0


@dataclass(frozen=True, slots=True)
class PrecisionNoise:
    """The float model's output against its own after a tiny change, which makes later ops round otherwise."""

    dtype: str
    sqnr_db: float
    kl_divergence: float | None = None

    def quality_db(self, loss: Loss) -> float:
        return sqnr_db(1, self.kl_divergence) if loss == "kl" and self.kl_divergence else self.sqnr_db

    def bounds(self, output: Output) -> bool:
        """Whether that output is about as good as this noise lets it be."""
        reached_db = output.quality_db
        return reached_db is not None and abs(reached_db - self.quality_db(output.loss)) < _NEAR_DB

    def explanation(self, loss: Loss) -> str:
        figure = (
            f"KL {self.kl_divergence:.2g}"
            if loss == "kl" and self.kl_divergence
            else f"{self.sqnr_db:.0f} dB"
        )
        finer = "float16 or float32" if self.dtype == "bfloat16" else "float32"
        return (
            f"In {self.dtype}, the least change inside the float model takes its output to about {figure}, "
            f"so no format can be expected to do better. Run the model in {finer} to see past that."
        )
