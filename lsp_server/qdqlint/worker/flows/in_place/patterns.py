"""Makes an override of a pattern in a library's own syntax, and respells one that selects no layer."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Protocol

from torch import nn

from qdqlint.report import Location
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, Respelling

_WORD = re.compile(r"(?<!\\)\b[A-Za-z_]\w{2,}")
_LIKENESS = 0.75


class PatternSyntax(Protocol):
    """How one library reads the patterns of its config."""

    def selects(self, pattern: str, name: str, module: nn.Module) -> bool:
        """The library's own answer, for a float module."""

    def respellings(self, pattern: str) -> Iterable[Respelling]:
        """What the pattern would be if it was written by another syntax's rules, the narrowest first."""


class Patterns:
    """Reads patterns against one float model. `words` may occur in a pattern, beside its modules' names."""

    def __init__(self, syntax: PatternSyntax, model: nn.Module, words: Iterable[str] = ()) -> None:
        self._syntax, self._words = syntax, tuple(words)
        self._modules = dict(model.named_modules())
        self._layers = {name: module for name, module in self._modules.items() if matrices(module)}

    def override(self, pattern: str, location: Location | None, excludes: bool) -> ModuleOverride | None:
        """None for the exclusion of modules with nothing to quantize in them, which does no harm."""
        selects = partial(self._syntax.selects, pattern)
        if self._selected(pattern, self._layers):
            return ModuleOverride("name", pattern, location, selects, excludes)
        others = self._selected(pattern, self._modules)
        if (
            excludes
            and others
            and not any(map(matrices, (x for each in others.values() for x in each.modules())))
        ):
            return None
        return ModuleOverride("regex", pattern, location, selects, excludes, respelling=self._meant(pattern))

    def _selected(self, pattern: str, modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        return {name: each for name, each in modules.items() if self._syntax.selects(pattern, name, each)}

    def _meant(self, pattern: str) -> Respelling | None:
        """A change of syntax is likelier than a typo, and either is likelier than both."""
        corrected = _WORD.sub(lambda found: self._corrected(found[0]), pattern)
        tries = [*self._syntax.respellings(pattern), Respelling(corrected)]
        tries += self._syntax.respellings(corrected)
        found = (each._replace(layers=tuple(self._selected(each.pattern, self._layers))) for each in tries)
        return next((each for each in found if each.layers), None)

    def _corrected(self, word: str) -> str:
        if any(word in known for known in self._vocabulary.values()):
            return word
        nearest = difflib.get_close_matches(word.lower(), self._vocabulary, n=1, cutoff=_LIKENESS)
        return self._vocabulary[nearest[0]] if nearest else word

    @cached_property
    def _vocabulary(self) -> dict[str, str]:
        """The known words, by their lower case."""
        parts = (part for name in self._modules for part in name.split("."))
        classes = (type(module).__name__ for module in self._layers.values())
        return {word.lower(): word for word in (*classes, *parts, *self._words)}
