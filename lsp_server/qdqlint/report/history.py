"""The steps between the user's float model and the model that the script calls."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class History:
    """The steps that a model went through."""

    is_changed: bool = False
    """Whether a step that should keep the model's function changed it."""
