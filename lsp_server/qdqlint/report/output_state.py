"""Whether the output's SQNR is a figure, or stands for something else."""

from __future__ import annotations

import math
from typing import Literal

from qdqlint.report.figures import EXACT_DB
from qdqlint.report.output import Output

OutputState = Literal["measured", "not-measured", "identical", "not-finite"]


def state_of(output: Output) -> OutputState:
    """An SQNR is clamped, so both a model that was left as it was and one that gives NaN have a number."""
    if (total := output.total) is None:
        return "not-measured"
    if math.isnan(total.sqnr_db) or (total.sqnr_db <= -EXACT_DB and total.mse is None):
        return "not-finite"
    return "identical" if total.sqnr_db >= EXACT_DB else "measured"
