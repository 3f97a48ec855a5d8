"""One conversion, and the report of a whole script."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from qdqlint.report.calibration import Calibration
from qdqlint.report.cross_terms import CrossTerms
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.report.history import History
from qdqlint.report.inventory import Inventory
from qdqlint.report.layer import Layer
from qdqlint.report.location import Location
from qdqlint.report.lowering import Lowering
from qdqlint.report.module_names import is_inside
from qdqlint.report.output import Output
from qdqlint.report.precision_noise import PrecisionNoise
from qdqlint.report.recipe import RecipeStep
from qdqlint.report.repairs import Repairs
from qdqlint.report.sample import Sample

Scope = Literal["global", "name", "regex", "type", "operator", "nodes", "filter", "argument"]
"""An "argument" is one that the config does not know, and takes without a word."""


@dataclass(frozen=True, slots=True)
class Override:
    """One entry of the user's config, such as `set_module_name("head", None)`, and what it really did."""

    scope: Scope
    pattern: str
    location: Location | None
    dialect: str = ""
    """The quantizer or mapping that holds the override."""
    excludes: bool = False
    """Whether it leaves its layers in float."""
    covered: tuple[str, ...] = ()
    """The quantizable layers that the pattern selects."""
    taken: tuple[str, ...] = ()
    """Those that got this override's config."""
    beaten_by: int | None = None
    """The index of the override that won instead."""
    failure: str | None = None
    """Why the library ignored the override, where that is known."""
    used: Location | None = None
    """The call that took the override, where a conversion is made of several."""
    prefix: str = ""
    """The module that `pattern` is relative to."""
    respelled: str | None = None
    """For a pattern that selects no layer, a similar one with which the library selects some."""
    meant: tuple[str, ...] = ()
    """The modules that `respelled` selects."""
    built: Location | None = None
    """In torchao, the call that made the config."""

    def reaches(self, name: str) -> bool:
        """Whether that module is inside the one that the config was given for."""
        return is_inside(name, self.prefix)

    def relative(self, name: str) -> str:
        return name.removeprefix(self.prefix).removeprefix(".")


@dataclass(frozen=True, slots=True)
class Module:
    """A module of the float model. The root's name is empty."""

    name: str
    summary: str
    """Its own line of `print(model)`."""
    definition: Location | None = None
    class_body: Location | None = None
    """A line inside its class, where that is the user's."""
    from_library: bool = False


@dataclass(frozen=True, slots=True)
class ConfigSource:
    """Where the user's config object is made, completed and handed over."""

    dialect: str
    built: Location | None = None
    completed: Location | None = None
    used: Location | None = None
    steps: tuple[RecipeStep, ...] = ()
    """Those that quantize, where the config is a recipe."""
    needs_eval: bool = False
    """Whether eager mode's `prepare` got a model with a batch norm in training mode."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """The batches that the models were compared on."""

    origin: Literal["script", "example", "setting", "argument", "none"] = "none"
    calibrated: int = 0
    held_out: int = 0
    sampled: bool = False
    """Whether the script had more."""

    @property
    def batches(self) -> int:
        return self.calibrated + self.held_out


@dataclass(frozen=True, slots=True)
class Conversion:
    """One model being quantized, with all that was measured of it."""

    flow: str
    location: Location | None
    """The convert call."""
    occurrence: int = 1
    model: str = ""
    output: Output = field(default_factory=Output)
    layers: tuple[Layer, ...] = ()
    modules: tuple[str, ...] = ()
    tree: tuple[Module, ...] = ()
    """Parents come before their children."""
    overrides: tuple[Override, ...] = ()
    config: ConfigSource | None = None
    calibration: Calibration | None = None
    inputs: Inputs = field(default_factory=Inputs)
    notes: tuple[str, ...] = ()
    """What could not be measured, and why."""
    fingerprint: Fingerprint | None = None
    """Of the float model's output, once all batches are compared."""
    history: History = field(default_factory=History)
    inventory: Inventory = field(default_factory=Inventory)
    samples: tuple[Sample, ...] = ()
    """Of all batches that the output was compared on, which may be more than the headline's."""
    cross_terms: CrossTerms | None = None
    repairs: Repairs = field(default_factory=Repairs)
    continued_in: str | None = None
    """Where the script uses its model only to quantize it further, the name of the last such conversion."""
    precision_noise: PrecisionNoise | None = None

    @property
    def name(self) -> str:
        where = f" at {PurePath(self.location.path).name}:{self.location.line}" if self.location else ""
        return f"{self.model or 'model'}{where}" + (f" #{self.occurrence}" if self.occurrence > 1 else "")

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers)

    @property
    def own_layers(self) -> list[Layer]:
        """Without those of the model's other steps, which have their findings and their fixes there."""
        return [layer for layer in self.layers if not layer.quantized_in]

    def noise_that_bounds(self, output: Output) -> PrecisionNoise | None:
        """Its precision noise, if the `output` of an edited run is about as good as that lets it be."""
        return self.precision_noise if self.precision_noise and self.precision_noise.bounds(output) else None

    def layers_by_name(self) -> dict[str, Layer]:
        return {layer.fqn: layer for layer in self.layers}

    def defaults(self) -> list[int]:
        """The indices of the overrides that a new default changes. Broad rules stand in for a global one."""
        rules = [(index, each) for index, each in enumerate(self.overrides) if not each.excludes]
        general = [index for index, each in rules if each.scope in ("global", "filter")]
        if self.flow not in ("pt2e", "fx", "eager") or any(self.overrides[index].taken for index in general):
            return general
        # A line in a loop makes a rule for each module.
        taken = Counter(each.location for _, each in rules for _ in each.taken)
        broad = [index for index, each in rules if each.scope == "type" or len(each.taken) > 1]
        in_loops = [index for index, each in rules if each.location and taken[each.location] > 1]
        return broad or in_loops or general

    def takers(self, key: str) -> list[Layer]:
        """The layers that get this candidate when it becomes the default."""
        return [layer for layer in self.followers() if layer.candidate(key)]

    def followers(self) -> list[Layer]:
        """The layers that those overrides decide."""
        defaults = set(self.defaults())
        return [layer for layer in self.layers if layer.override in defaults]

    def name_in_config(self, layer: Layer) -> tuple[Location | None, str]:
        """With the call that takes the config. In a loop over blocks, one name stands for a layer of each."""
        override = None if layer.override is None else self.overrides[layer.override]
        if override and override.prefix and layer.quantized:
            return override.used, override.relative(layer.fqn)
        is_by_op = self.flow == "pt2e" and layer.functional and layer.quantized
        return None, layer.selector if is_by_op else layer.fqn


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a run did not go through: the script's fault, its environment's, or ours."""

    kind: Literal["raised", "crashed", "timed out", "no quantization", "environment", "internal"]
    message: str
    location: Location | None = None
    traceback: str = ""


@dataclass(frozen=True, slots=True)
class Report:
    """All that one run of a script measured."""

    script: str
    runs: tuple[Conversion, ...] = ()
    """The conversions, under the name that they are stored by."""
    failure: Failure | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """The text of each user file as it ran. Every location refers to this text."""
    lowerings: tuple[Lowering, ...] = ()
    is_partial: bool = False
    """Whether the script is still running, or was ended early by `--until`."""

    @property
    def conversions(self) -> tuple[Conversion, ...]:
        return self.runs

    @property
    def has_results(self) -> bool:
        """A model may be lowered without being quantized."""
        return bool(self.conversions or self.lowerings)
