"""The time of `check` and `fix` on SmolLM2 with 4-bit weights."""

from benchmarks.performance.fixing import rows_of
from benchmarks.performance.row import Row


def rows() -> list[Row]:
    return rows_of("smollm2_int4", check_target=2.5)
