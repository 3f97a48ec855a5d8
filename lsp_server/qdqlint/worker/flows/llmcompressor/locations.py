"""The user's lines for a recipe, whether it is written as objects or in YAML."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from qdqlint.report import Location
from qdqlint.worker.flows.config_history import history_of, key_locator
from qdqlint.worker.flows.yaml_locations import YamlConfig, entries

Locate = Callable[[int, tuple[str, ...], "str | None"], "Location | None"]
"""Gets the index of a modifier, the keys of one of its arguments, and a pattern there.

Without a pattern it gives the modifier's own line.
"""


def locator(recipe: Any, modifiers: Sequence[Any], call: Location | None, stage: str | None) -> Locate:
    """`recipe` is as the script gave it, and `modifiers` are what the library made of that."""

    def locate(index: int, keys: tuple[str, ...], pattern: str | None) -> Location | None:
        built = history_of(modifiers[index]).built or call
        return built if pattern is None else key_locator(built)(pattern)

    return _in_yaml(recipe, call, stage) if isinstance(recipe, str) else locate


def _in_yaml(recipe: str, call: Location | None, stage: str | None) -> Locate:
    config = YamlConfig(recipe, call)
    stages = (
        groups
        for name, groups in entries(config.root)
        if re.fullmatch(r".*_stage(_\d+)?", name.value) and name.value.startswith(stage or "")
    )
    groups = (group for each in stages for name, group in entries(each) if name.value.endswith("_modifiers"))
    modifiers = [modifier for group in groups for modifier in entries(group)]

    def locate(index: int, keys: tuple[str, ...], pattern: str | None) -> Location | None:
        if index >= len(modifiers):
            return call
        name, node = modifiers[index]
        for key in keys:
            node = {each.value: value for each, value in entries(node)}.get(key)
        own_line = config.location(name) or call
        if pattern is not None and (written := _item(node, pattern)):
            return config.location(written) or key_locator(own_line)(pattern)
        return own_line

    return locate


def _item(node: Any, pattern: str) -> Any:
    items = node.value if node and node.id == "sequence" else [node]
    return next((each for each in items if each and each.value == pattern), None)
