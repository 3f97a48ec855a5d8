"""Overrides that select modules, and the calls of a library that they were given to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from qdqlint.report import Location, Override
from qdqlint.report.conversion import Scope
from qdqlint.worker.capture.variables import Variables
from qdqlint.worker.flows.in_place.input_channels import InputChannels
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.overrides import ConfigChoice, Match


class Respelling(NamedTuple):
    """Another way to write a pattern."""

    pattern: str
    reason: str | None = None
    """Why the library does not read the first way as it was meant. None for a mere typo."""
    layers: tuple[str, ...] = ()
    """The names of those that it selects."""


@dataclass(frozen=True, eq=False)
class ModuleOverride:
    """One entry of a config, as the library reads it."""

    scope: Scope
    pattern: str
    location: Location | None
    selects: Callable[[str, nn.Module], bool]
    """Gets a float module, with its name in the model that the library was given."""
    excludes: bool = False
    respelling: Respelling | None = field(default=None, kw_only=True)
    """Only for a pattern that selects no layer."""
    unasked: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """By name, the layers that it gets only because a default was dropped, each with the explanation."""

    def rank(self, name: str, module: nn.Module) -> int:
        """Of the overrides that select a module the lowest wins, and among equals the first."""
        return 0

    def why_skipped(self, module: nn.Module) -> str:
        """Why a module that this override won is in float all the same."""
        return "its config selects it, but the library skipped it"

    def amended(self, override: Override) -> Override:
        """Gets what the adapter found that this entry did, and adds what only the library knows."""
        return override


@dataclass(eq=False)
class QuantizeCall:
    """One call that quantized a model or a part of it. Its names are relative to that part."""

    dialect: str
    config_location: Location | None
    """The call that takes the config."""
    location: Location | None
    overrides: Sequence[ModuleOverride]
    changed: Collection[str] = ()
    spared: Collection[str] = ()
    """The modules that the library keeps in float on its own account."""
    variables: Variables | None = None
    """Those of the code that made the call."""
    notes: Sequence[str] = ()
    is_adjustment: bool = False
    """Whether it only changes what an earlier call made. The conversion keeps that one's line and config."""
    fits_weights: bool = False
    """Whether its algorithm fits the weights to the calibration inputs, as AWQ and GPTQ do."""
    input_channels: dict[str, InputChannels] = field(default_factory=dict)
    """Of the linear layers that it has run, if the library `calibrates`."""


@dataclass(frozen=True)
class PlacedOverride:
    """An override within the whole model, whose module `prefix` its call was given."""

    entry: ModuleOverride
    call: QuantizeCall
    prefix: str
    call_index: int

    def relative(self, name: str) -> str | None:
        """A module's name as the call knows it, or None if it lies outside the call's module."""
        if not self.prefix or name == self.prefix:
            return name.removeprefix(self.prefix)
        return name.removeprefix(f"{self.prefix}.") if name.startswith(f"{self.prefix}.") else None

    def spares(self, name: str) -> bool:
        return self.relative(name) in self.call.spared

    def why_unasked(self, name: str) -> str | None:
        return self.entry.unasked.get(self.relative(name) or "")

    def described(self) -> Override:
        entry, call = self.entry, self.call
        said = entry.scope, entry.pattern, entry.location, call.dialect, entry.excludes
        override = Override(*said, used=call.config_location, prefix=self.prefix)
        if not entry.respelling:
            return override
        pattern, reason, names = entry.respelling
        meant = tuple(f"{self.prefix}.{name}".strip(".") for name in names)
        return replace(override, respelled=pattern, failure=reason, meant=meant)

    def selects_a_parent(self, name: str, root: nn.Module) -> bool:
        parts = (self.relative(name) or "").split(".") if self.entry.scope in ("name", "regex") else []
        parents = (".".join(parts[:depth]) for depth in range(1, len(parts)))
        model = root.get_submodule(self.prefix)
        return any(self.entry.selects(parent, model.get_submodule(parent)) for parent in parents)


def choice_for(pair: LayerPair, overrides: Sequence[PlacedOverride]) -> ConfigChoice:
    """The last call that changed the layer decides, and if none did, the first that selects it."""
    matches = []
    for index, each in enumerate(overrides):
        name = each.relative(pair.layer.module)
        if name is not None and each.entry.selects(name, pair.reference):
            by_call = -1 - each.call_index if name in each.call.changed else each.call_index
            matches.append(Match(index, (by_call, each.entry.rank(name, pair.reference), index)))
    return ConfigChoice(pair.layer.fqn, pair.layer.quantized, matches)
