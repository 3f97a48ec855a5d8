"""A recipe as its library resolved it. The user's text does not show what a preset or a variable holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from qdqlint.report.location import Location


@dataclass(frozen=True, slots=True)
class RecipeGroup:
    """The layers that one step gives one scheme."""

    name: str
    """Its key in the config: a preset's name, or its own."""
    targets: tuple[str, ...]
    spelling: str
    """As in `Candidate`."""


@dataclass(frozen=True, slots=True)
class RecipeStep:
    """One step of a recipe that quantizes, such as a modifier of llm-compressor."""

    kind: str
    """The name of its class."""
    location: Location | None
    """The call that makes it, or the line of its name in YAML."""
    form: Literal["preset", "presets", "groups"] = "groups"
    """How the user gave its groups."""
    groups: tuple[RecipeGroup, ...] = ()
    ignore: tuple[str, ...] = ()
