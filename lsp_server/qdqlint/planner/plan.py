"""A plan, and the price of what it does beyond loss and bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from qdqlint.planner.moves import Move
from qdqlint.report.candidate import Keys

Family = tuple[str | None, bool]
"""The default for activations, and whether an exception changes any. A family's estimates err alike."""
PLAIN: Family = None, False

RULE_DB = 0.03
"""What one more entry in the config has to gain."""
_SLOWDOWN_DB = 15.0
"""What it would take to justify all of a model's compute in float."""
ACTIVATION_DB = 0.3
"""Other activations take a longer edit and change a layer's neighbours, so their estimate is less sure."""
RELUCTANT_FLOAT_DB = 3.3
"""Where nothing was asked that needs it, float is only for a layer with three quarters of the loss."""
FLOAT_DB = 0.6


def penalty_db(move: Move, float_db: float) -> float:
    """The gain that a move must bring to be worth its loss of speed, and its risk."""
    risk_db = float_db * move.floats or ACTIVATION_DB * move.changes_activations
    return _SLOWDOWN_DB * move.slowdown + risk_db


@dataclass(frozen=True)
class Plan:
    """A new default, and the exceptions to it. Two plans are equal if they make the same edit."""

    default: Keys = ()
    exceptions: Mapping[str, Keys] = field(default_factory=dict)
    loss: float = field(default=1.0, compare=False)
    """Estimated, as a part of the present loss."""
    bytes: int = field(default=0, compare=False)
    float_share: float = field(default=0.0, compare=False)
    """The part of the quantized weights that it returns to float."""
    penalty_db: float = field(default=0.0, compare=False)
    """For its slowdown and its length."""
    family: Family = field(default=PLAIN, compare=False)
    repairs: Keys = ()
    """`loss` does not count what they gain."""

    def __hash__(self) -> int:
        return hash((self.default, frozenset(self.exceptions.items()), self.repairs))

    @property
    def is_empty(self) -> bool:
        return not (self.default or self.exceptions or self.repairs)
