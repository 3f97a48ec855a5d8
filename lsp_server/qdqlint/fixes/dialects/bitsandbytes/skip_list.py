"""Writes the entries of `llm_int8_skip_modules`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.name_lists import MOST_SPELLED_OUT
from qdqlint.fixes.patterns import patterns_of
from qdqlint.report import Layer


def spared_layers(change: ConfigChange) -> list[Layer]:
    """The layers of the default skip list, if that is in force."""
    floats = (each for each in change.conversion.layers if not (each.quantized or each.left_in_float))
    followers = (each for each in floats if (found := change.override_of(each)) and found.scope == "global")
    return [each for each in followers if not each.quantized_unasked]


def entries_for(change: ConfigChange, layers: Sequence[Layer]) -> list[str]:
    """The fewest plain entries that skip these layers, and no other that is quantized."""
    prefix = next((f"{x.prefix}." for x in change.conversion.overrides if x.scope == "global"), ".")

    def as_loaded(layer: Layer) -> str:
        return layer.module.removeprefix(prefix).removesuffix(".base_layer")  # An adapter of peft's.

    names = list(map(as_loaded, layers))
    others = {as_loaded(each) for each in change.conversion.layers if each.quantized} - set(names)
    by_ending = defaultdict(list)
    for name in names:
        by_ending[next((x for x in _endings(name) if not _skips_any(x, others)), None)].append(name)
    endings = tuple(ending for ending, group in by_ending.items() if ending and len(group) > 1)
    entries = []
    for pattern in patterns_of(name for name in names if not name.endswith(endings)):
        # A name also selects those that end in it, and a regex does not.
        is_long = len(pattern.names) > MOST_SPELLED_OUT
        texts = [pattern.regex.replace(r"\.", ".")] if is_long else pattern.names
        entries += [text + "$" * _skips_any(text, others) for text in texts]
    return [*entries, *endings]


def _endings(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit())


def _skips_any(entry: str, names: Collection[str]) -> bool:
    return any(name.endswith(entry) or re.match(rf"(?:{entry})(\.|$)", name) for name in names)
