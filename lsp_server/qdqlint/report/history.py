"""The steps between the user's float model and the model that the script calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from qdqlint.report.location import Location

StepKind = Literal["export", "fuse", "prepare", "switch", "repair", "convert", "load", "script"]
"""A `switch` is between training and eval mode. `script` is what the script does by its own statements.

Of a `repair`, only the part that should keep the float function is a step. The rest is the conversion.
"""

Outcome = Literal["kept", "changed", "learned", "unchecked"]
"""`learned` is a change that the script means to make, such as training. Later steps start from it."""

Reason = Literal[
    "training-mode", "statistics", "replaced", "setting", "values", "missing-keys", "state", "unknown"
]


@dataclass(frozen=True, slots=True)
class Step:
    """One thing that was done to the model, and what that did to its output."""

    kind: StepKind
    call: str = ""
    """The library's function. Empty for the script's own statements."""
    location: Location | None = None
    """That call. For the script's own statements, the first use of the model after them."""
    outcome: Outcome = "unchecked"
    sqnr_db: float | None = None
    """Against the stage before it, with rounding off up to the conversion. None if not measured alone."""
    since: Location | None = None
    """The last use of the model before the script's own statements."""


@dataclass(frozen=True, slots=True)
class Change:
    """The first step that changed the model's function, with the evidence for why."""

    step: int
    """Its index in the history."""
    sqnr_db: float
    reason: Reason = "unknown"
    layer: str | None = None
    """The first one whose output differs."""
    calls: int = 1
    """How often the model called that layer before the step."""
    names: tuple[str, ...] = ()
    """The setting, the tensors or the keys that the reason is about."""
    was: str = ""
    """The layer's class or the setting's value, before the step."""
    now: str = ""
    part: str = ""
    """The module that the step was given, where that is not the whole model."""
    norm_eps: dict[str, float] = field(default_factory=dict)
    """Where an exported graph has lost them: each batch norm's `eps`, by the name of its running mean."""


@dataclass(frozen=True, slots=True)
class History:
    """The steps that a model went through."""

    is_changed: bool = False
    """Whether a step that should keep the model's function changed it."""
    steps: tuple[Step, ...] = ()
    change: Change | None = None
    called_batches: int = 0
    """Where the output is compared on the script's own calls alone, on how many of them."""
    is_loaded: bool = False
    """Whether a checkpoint replaced what the conversion made, so that its layers are not measured."""
