"""The fixes that a rule can put on a finding. Each is a value that says what to change, and not how.

`fixes/writing.py` turns one into an edit. Its effect is read from the conversion at `conversion_index`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from qdqlint.report import Location
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT


@dataclass(frozen=True, slots=True)
class SetConfig:
    """Gives some layers another qconfig, or changes the global one. It may also repair the result."""

    conversion_index: int
    layers: Mapping[str, Keys] = field(default_factory=dict)
    everywhere: Keys = ()
    """Applied to the global config, before any layer's own keys."""
    positions: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """Where to look first for each of `layers` among the conversion's, which may be thousands."""
    repairs: Keys = ()
    """The keys of the repairs that the script is to make, in place of any that it has."""

    def __hash__(self) -> int:
        return hash((frozenset(self.layers.items()), self.everywhere, self.repairs))

    def then(self, other: SetConfig) -> SetConfig:
        """Both fixes as one."""
        layers = dict(self.layers)
        for name, keys in other.layers.items():
            layers[name] = keys if FLOAT in keys else _joined(layers.get(name, ()), keys)
        everywhere = _joined(self.everywhere, other.everywhere)
        return SetConfig(self.conversion_index, layers, everywhere, repairs=other.repairs or self.repairs)


def _joined(first: Keys, second: Keys) -> Keys:
    return tuple(key for key in first if key not in (*second, FLOAT)) + second


@dataclass(frozen=True, slots=True)
class RenamePattern:
    """Changes the layer name that the override at `location` selects."""

    conversion_index: int
    location: Location | None
    old: str
    new: str
    is_argument: bool = False
    """Whether it is the name of an argument instead."""


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter of a library's function, by which its argument is found in the user's call."""

    function: str
    position: int | None
    """None if it is keyword-only."""
    keyword: str


@dataclass(frozen=True, slots=True)
class InsertCall:
    """Adds `code` as a statement before, or after, the statement at `location`."""

    conversion_index: int | None
    title: str
    location: Location
    code: str
    """Such as `$argument.eval()`. `$result` stands for the model that the call returns or changes."""
    argument: Parameter | None = None
    """`$argument` stands for what the call at `location` passes for this."""
    imports: tuple[str, ...] = ()
    """What `code` needs, as `module` or `module:name`."""
    after: bool = False


@dataclass(frozen=True, slots=True)
class MoveCall:
    """Moves the statement at `location`, with its comments, before or after the one at `target`."""

    conversion_index: int | None
    title: str
    location: Location
    target: Location
    after: bool = False


@dataclass(frozen=True, slots=True)
class MoveConfig:
    """Moves the statement at `location` ahead of the `prepare` call at `target`.

    Where it names the prepared model, it then names the one that the call is given.
    """

    conversion_index: int
    title: str
    location: Location
    target: Location


@dataclass(frozen=True, slots=True)
class RescaleArgument:
    """Multiplies a positional argument of the call at `location` by `gain`, and adds `offset`."""

    conversion_index: int
    title: str
    location: Location
    position: int
    gain: float
    offset: float


Fix = SetConfig | RenamePattern | InsertCall | MoveCall | MoveConfig | RescaleArgument
