"""What a script gives on inputs that it otherwise never sees."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from benchmarks.fixing.processes import ask
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import path_for


@dataclass(frozen=True)
class Result:
    sqnr_db: float
    kl: float | None
    packed_bytes: int

    @property
    def quality_db(self) -> float:
        """By the KL divergence where there is one. Half the loss is 3 dB more."""
        return self.sqnr_db if self.kl is None else -10 * math.log10(self.kl)

    def __str__(self) -> str:
        quality = f"{self.sqnr_db:.2f} dB" if self.kl is None else f"KL {self.kl:.4f}"
        return f"{quality}, {self.packed_bytes / (1 << 20):.2f} MB"


def judge(scripts: Sequence[Script]) -> list[Result]:
    """Runs those that have no stored result, all in one process."""
    jobs = [(path_for(".json", asdict(each)), asdict(each)) for each in scripts]
    if missing := {str(path): script for path, script in jobs if not path.exists()}:
        ask("plain_run", missing)
    return [Result(**json.loads(path.read_text())) for path, _ in jobs]
