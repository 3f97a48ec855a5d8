"""The list of modules that one of transformers' quantization configs keeps in float."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import nn

from qdqlint.report import Location
from qdqlint.worker.flows.config_history import key_locator
from qdqlint.worker.flows.in_place.loading import skipped_names
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, Respelling
from qdqlint.worker.flows.in_place.patterns import Patterns


class _SkipList:
    """An entry is a regex that matches from the start of a name up to a dot, or else the name's end."""

    def selects(self, pattern: str, name: str, module: nn.Module) -> bool:
        return bool(skipped_names([name], [pattern]))

    def respellings(self, pattern: str) -> Iterator[Respelling]:
        bare = pattern.removeprefix("re:")
        yield Respelling(bare, "an entry is a regex as it is, without `re:`")
        yield Respelling(bare.removesuffix(".weight"), "an entry names a module, and not its weight")
        reason = "an entry must match the end of a layer's name, or its start up to a dot"
        yield from (Respelling(each, reason) for each in (f".*{bare}", f".*{bare}.*"))


def exclusions_of(entries: Iterable[str], model: nn.Module, config: Location | None) -> list[ModuleOverride]:
    """For a quantizer that asks by the module's name."""
    patterns, locate = Patterns(_SkipList(), model), key_locator(config)
    found = (patterns.override(each, locate(each), excludes=True) for each in entries)
    leaves = {name: module for name, module in model.named_modules() if not any(module.children())}
    return [_as_loaded(each, leaves) for each in found if each]


def _as_loaded(entry: ModuleOverride, leaves: dict[str, nn.Module]) -> ModuleOverride:
    """The script may go on to wrap the layers in adapters, which gives them longer names."""
    wrappers = tuple(f"{name}." for name, module in leaves.items() if entry.selects(name, module))
    return replace(
        entry, selects=lambda name, module: name.startswith(wrappers) or entry.selects(name, module)
    )
