"""What a dialect is given to write."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.callers.others import OtherScripts
from qdqlint.fixes.code import Code, UserFunction
from qdqlint.fixes.dialects.submodules import by_call
from qdqlint.fixes.syntax import scope_of, top_level_statement
from qdqlint.report import Layer, Override, Report
from qdqlint.report.layer import CUSTOM, REDUCE_RANGE
from qdqlint.report.repairs import LIBRARY_REPAIRS
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.edits import EditableFile, string_literal


class ConfigChange:
    """A `SetConfig` with the conversion that it is for, and the builder that takes its edits."""

    def __init__(self, fix: SetConfig, report: Report, builder: EditBuilder, candidates: str | None) -> None:
        self._fix = fix
        self.report = report
        self.builder = builder
        self._others = OtherScripts(report)
        self.conversion = report.conversions[fix.conversion_index]
        assert self.conversion.config
        self.config = self.conversion.config
        layers = (self._layer(name, fix.positions.get(name, 0)) for name in fix.layers)
        self.swaps = [(layer, fix.layers[layer.fqn]) for layer in layers if layer]
        """The layers that change, each with the keys of its candidates."""
        self.everywhere = fix.everywhere
        """The keys of the candidates for the global config."""
        self.repairs = LIBRARY_REPAIRS.intersection(fix.repairs)
        """Those that the library is to make itself."""
        self._candidates = candidates or ""
        if any(REDUCE_RANGE in keys for _, keys in self.swaps) and self._has_a_global_config:
            # A kernel saturates by the range of its input, which the layers before it choose.
            self.everywhere = tuple(dict.fromkeys((*self.everywhere, REDUCE_RANGE)))
            rest = ((layer, tuple(key for key in keys if key != REDUCE_RANGE)) for layer, keys in self.swaps)
            self.swaps = [(layer, keys) for layer, keys in rest if keys]

    @property
    def _has_a_global_config(self) -> bool:
        return any(each.scope == "global" and each.taken for each in self.conversion.overrides)

    @property
    def is_qat(self) -> bool:
        return self.conversion.output.fake_against_float is not None

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return self.conversion.layers_by_name()

    @cached_property
    def defaults(self) -> list[Override]:
        """The overrides that `everywhere` changes."""
        return [self.conversion.overrides[index] for index in self.conversion.defaults()]

    @cached_property
    def followers(self) -> list[Layer]:
        return self.conversion.followers()

    def by_call(self) -> Iterator[ConfigChange]:
        """The same change for each call that quantized a submodule, in the names that its config uses."""
        index, runs = self._fix.conversion_index, self.report.conversions
        for fix, conversion in by_call(self._fix, self.conversion):
            report = replace(self.report, runs=(*runs[:index], conversion, *runs[index + 1 :]))
            yield ConfigChange(fix, report, self.builder, self._candidates)

    def _layer(self, name: str, position: int) -> Layer | None:
        there = self.conversion.layers[position : position + 1]
        return there[0] if there and there[0].fqn == name else self.layers.get(name)

    def is_exported(self, file: EditableFile, node: ast.AST) -> bool:
        """Whether `node` is part of a module's variable that other scripts get too."""
        is_global = isinstance(scope_of(file.source, node), ast.Module)
        return is_global and bool(self._others.user_of(file.path, top_level_statement(file.source, node)))

    def override_of(self, layer: Layer) -> Override | None:
        return None if layer.override is None else self.conversion.overrides[layer.override]

    def custom_config(self, key: str) -> Code:
        """The code for a candidate from the `candidates` setting."""
        file, _, function = self._candidates.rpartition(":")
        lookup = f"{function}()[{string_literal(key.removeprefix(CUSTOM))}]"
        return Code(lookup, (UserFunction(Path(file).resolve(), function, lookup),))
