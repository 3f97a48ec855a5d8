"""A recipe's modifiers as the library resolved them, and their targets and `ignore` lists as overrides."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from compressed_tensors.utils.match import is_match
from torch import nn

from qdqlint.report import Location, Override
from qdqlint.report.recipe import RecipeGroup, RecipeStep
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, QuantizeCall, Respelling
from qdqlint.worker.flows.in_place.patterns import Patterns
from qdqlint.worker.flows.llmcompressor.candidates import group_of, spelled
from qdqlint.worker.flows.llmcompressor.locations import Locate

_REGEX = "re:"
_EXACT = 'a pattern without "re:" must be the whole name of a module or of a class'
_ANCHORED = "a regex must match from the start of the name"
_CONTAINER = "a pattern selects only the modules that it matches, not the layers inside"
_BESIDE_GROUPS = "`targets` is not read where the config groups or the scheme have their own"


class _Syntax:
    def selects(self, pattern: str, name: str, module: nn.Module) -> bool:
        try:
            return bool(is_match(name, module, pattern))
        except re.error:  # A respelling. The library raises for one of the user's, if it gets to it.
            return False

    def respellings(self, pattern: str) -> Iterator[Respelling]:
        if pattern.startswith(_REGEX):
            regex = pattern.removeprefix(_REGEX)
            yield Respelling(f"{_REGEX}.*{regex.removeprefix('^')}", _ANCHORED)
            yield Respelling(rf"{pattern.removesuffix('$')}\..*", _CONTAINER)
            return
        regex = ".*".join(map(re.escape, pattern.split("*")))
        yield Respelling(f"{_REGEX}{regex}{'$' * (not pattern.endswith('*'))}", _EXACT)
        yield Respelling(rf"{_REGEX}.*\.{regex}$", _EXACT)
        yield Respelling(rf"{_REGEX}{regex}\..*", _CONTAINER)
        yield Respelling(rf"{_REGEX}.*\.{regex}\..*", _EXACT)
        yield Respelling(f"{_REGEX}{pattern}", _EXACT)


@dataclass(frozen=True, eq=False)
class Rule(ModuleOverride):
    """One pattern of a modifier. The last modifier that targets a layer and does not ignore it decides."""

    modifier: Location | None = None
    ignored: Sequence[str] = ()
    failure: str | None = None

    def rank(self, name: str, module: nn.Module) -> int:
        if self.excludes:
            return 1
        return 2 if is_match(name, module, self.ignored) else 0

    def why_skipped(self, module: nn.Module) -> str:
        return "llm-compressor quantizes only nn.Linear and nn.Embedding"

    def amended(self, override: Override) -> Override:
        """An `ignore` always holds in its own modifier. It may leave its layers to another one."""
        override = replace(override, used=self.modifier, failure=self.failure or override.failure)
        return replace(override, taken=override.covered, beaten_by=None) if self.excludes else override


@dataclass(eq=False)
class RecipeCall(QuantizeCall):
    """One call of `oneshot`."""

    steps: Sequence[RecipeStep] = ()
    has_dataset: bool = False
    is_fed: bool = False
    """Whether the library has read the data set."""


def step_of(modifier: Any, location: Location | None) -> RecipeStep:
    schemes, given = modifier.resolved_config.config_groups, modifier.scheme
    names = [given] if isinstance(given, str) else list(given or schemes)
    groups = (
        RecipeGroup(name, tuple(scheme.targets), spelled(group_of(scheme)))
        for name, scheme in zip(names, schemes.values(), strict=True)
    )
    return RecipeStep(
        type(modifier).__name__,
        location,
        "preset" if isinstance(given, str) else "presets" if given else "groups",
        tuple(groups),
        tuple(modifier.ignore),
    )


def rules_of(quantizers: Mapping[int, Any], model: nn.Module, locate: Locate) -> list[Rule]:
    """The strongest first. `quantizers` are by their index in the recipe."""
    patterns, found = Patterns(_Syntax(), model), list[Rule]()
    for index, modifier in sorted(quantizers.items(), reverse=True):
        found += _rules(modifier, model, patterns, partial(locate, index))
    return found


def _rules(modifier: Any, model: nn.Module, patterns: Patterns, locate: Any) -> Iterator[Rule]:
    rule = partial(Rule, modifier=locate((), None), ignored=modifier.ignore)
    for pattern in dict.fromkeys(modifier.ignore):
        if entry := patterns.override(pattern, locate(("ignore",), pattern), excludes=True):
            yield rule(**vars(entry))
    targets = list(_targets(modifier))[::-1]  # Of two groups with the same target, the later one wins.
    classes = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    for path, pattern in sorted(targets, key=lambda x: (x[1] in classes, _REGEX in x[1], x[1])):
        entry = patterns.override(pattern, locate(path, pattern), excludes=False)
        if entry and not _is_for_attention(pattern, model):
            yield rule(**vars(replace(entry, scope="global") if pattern == "Linear" else entry))
    for pattern in modifier.targets:
        if pattern != "Linear" and pattern not in (each for _, each in targets):
            place = locate(("targets",), pattern)
            yield rule("regex", pattern, place, lambda name, module: False, failure=_BESIDE_GROUPS)


def _targets(modifier: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each with the keys that lead to it."""
    lists: dict[tuple[str, ...], list[str]] = {("targets",): modifier.targets}
    if modifier.config_groups:
        lists = {("config_groups", key, "targets"): x.targets for key, x in modifier.config_groups.items()}
    elif isinstance(modifier.scheme, dict):
        lists = {("scheme", key): targets for key, targets in modifier.scheme.items()}
    elif modifier.scheme is None:  # It quantizes the cache alone.
        lists = {}
    return ((path, pattern) for path, targets in lists.items() for pattern in dict.fromkeys(targets))


def _is_for_attention(pattern: str, model: nn.Module) -> bool:
    matched = [x for name, x in model.named_modules() if is_match(name, x, pattern)]
    return bool(matched) and all(hasattr(each, "impl") for each in matched)
