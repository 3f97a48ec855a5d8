"""Which repairs a conversion has had, and which it can have."""

from __future__ import annotations

from dataclasses import dataclass

from qdqlint.report.location import Location

EQUALIZE, SMOOTH = "equalize", "smooth"
WEIGHT_RANGES, ROUNDING, BIASES = "weight-ranges", "rounding", "biases"
ACTIVATION_RANGES = "activation-ranges"
GPTQ = "gptq"
REPAIRS = (EQUALIZE, SMOOTH, ACTIVATION_RANGES, WEIGHT_RANGES, ROUNDING, BIASES, GPTQ)
"""The keys, in the order in which repairs are applied."""
LIBRARY_REPAIRS = frozenset({GPTQ})
"""Those that the user's library makes itself, so that its dialect writes them into the config."""
REPAIR_NAMES = {
    EQUALIZE: "equalization",
    SMOOTH: "smoothing",
    WEIGHT_RANGES: "tuned weight ranges",
    ROUNDING: "error-compensating rounding",
    BIASES: "bias correction",
    ACTIVATION_RANGES: "tuned activation ranges",
    GPTQ: "GPTQ",
}


@dataclass(frozen=True, slots=True)
class Repairs:
    """What a fix needs to know to add repairs to the script."""

    possible: tuple[str, ...] = ()
    """Those that fit the flow, the model and the data."""
    limit: str | None = None
    """Why others are not possible, where the user could change that. It completes "..., since"."""
    applied: tuple[str, ...] = ()
    """Those that the script has made."""
    idle: tuple[str, ...] = ()
    """Those of them that found no scale to move in a model of `quantize_`."""
    applied_at: Location | None = None
    applied_s: float | None = None
    """The time that they took."""
    prepared_at: Location | None = None
    """The `prepare` call, in a flow that calibrates. Repairs are then fitted to calibration's batches."""
    data: str | None = None
    """In other flows, an expression that gives the script's batches where it quantizes."""
    fitted_batches: int | None = None
    """How many of the batches to fit to, where the others are needed to judge the result."""
    fitted_rows: int | None = None
    """The same for the rows of a script's only batch."""
    estimated_s: float | None = None
    """The time that the possible repairs would take together."""
