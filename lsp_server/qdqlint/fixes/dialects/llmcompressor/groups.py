"""A modifier's groups and its `ignore` list as a value, and the fewest changes that move layers in them."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any

from qdqlint.fixes.patterns import NamePattern, is_index, patterns_of
from qdqlint.report import Layer
from qdqlint.report.recipe import RecipeStep

_REGEX = "re:"
_CLASSES = {"linear": "Linear", "embedding": "Embedding"}
_MOST_NAMED = 2


@dataclass(frozen=True)
class Scheme:
    """How a group is quantized."""

    arguments: dict[str, Any]
    preset: str | None = field(compare=False)

    @staticmethod
    @lru_cache(maxsize=256)
    def of(spelling: str) -> Scheme:
        arguments = ast.literal_eval(spelling)
        return Scheme(arguments, arguments.pop("preset", None))


@dataclass
class Group:
    """`name` is its key in the user's text, and None for a new one."""

    name: str | None
    targets: list[str]
    scheme: Scheme


class GroupTable(dict[str, Any]):
    """A group as an entry of `config_groups`. Python can say it by its `preset`, if it has one."""

    def __init__(self, group: Group) -> None:
        super().__init__(targets=[*group.targets], **group.scheme.arguments)
        self.preset = group.scheme.preset


class Groups:
    """`layers` are those that the modifier decides, and `names` all that a pattern could select."""

    def __init__(self, step: RecipeStep, layers: Sequence[Layer], names: Collection[str]) -> None:
        self._form, self._layers, self._names = step.form, layers, names
        self._groups = [Group(each.name, [*each.targets], Scheme.of(each.spelling)) for each in step.groups]
        self._schemes_as_named = {each.name: each.scheme for each in self._groups}
        self._ignore = [*step.ignore]

    def group_of(self, layer: Layer) -> Group | None:
        """By the library's order: a name, then the patterns alphabetically, then a class."""
        by_target = {target: group for group in self._groups for target in group.targets}
        ordered = sorted(by_target, key=lambda target: (target.startswith(_REGEX), target))
        named = next((target for target in ordered if _selects(target, layer.module)), None)
        return by_target.get(named or _CLASSES.get(layer.op, ""))

    def _scheme_of(self, layer: Layer) -> Scheme | None:
        group = self.group_of(layer)
        return group.scheme if group and not any(_selects(x, layer.module) for x in self._ignore) else None

    def assign(self, wanted: Mapping[str, Scheme | None]) -> None:
        """By the names of modules. None is float."""
        self._change_whole_groups(wanted)
        moving = [x for x in self._layers if x.module in wanted and wanted[x.module] != self._scheme_of(x)]
        floats = {x.module for x in moving if wanted[x.module] is None}
        others = {x.module for x in moving} - floats
        self._ignore = self._without(self._ignore, others, set())
        for group in self._groups:
            group.targets = self._without(group.targets, others, floats)
        self._groups = [group for group in self._groups if group.targets] or self._groups[:1]
        self._ignore += self._patterns([x.module for x in moving if x.module in floats and self.group_of(x)])
        joining: dict[int, list[str]] = defaultdict(list)
        for layer in moving:
            if (scheme := wanted[layer.module]) and scheme != self._scheme_of(layer):
                if all(group.scheme != scheme for group in self._groups):
                    self._groups.append(Group(None, [], scheme))
                joining[[group.scheme for group in self._groups].index(scheme)].append(layer.module)
        for index, names in joining.items():
            self._groups[index].targets += self._patterns(names)
        self._groups = [group for group in self._groups if group.targets] or self._groups

    def _change_whole_groups(self, wanted: Mapping[str, Scheme | None]) -> None:
        """A group whose layers all get one new scheme keeps its targets."""
        placed = [(layer, self.group_of(layer)) for layer in self._layers if self._scheme_of(layer)]
        for group in self._groups:
            schemes = [
                x for layer, own in placed if own is group and (x := wanted.get(layer.module, group.scheme))
            ]
            is_one = bool(schemes) and all(each == schemes[0] for each in schemes)
            if is_one and all(each.scheme != schemes[0] for each in self._groups):
                group.scheme = schemes[0]

    def _without(self, targets: list[str], leaving: set[str], floats: set[str]) -> list[str]:
        """No layer is named in two groups, since runtimes differ on which would win. `ignore` always does."""
        kept: list[str] = []
        for target in targets:
            selected = [x.module for x in self._layers if _selects(target, x.module)]
            staying = [name for name in selected if name not in leaving and name not in floats]
            if selected and (not staying or not leaving.isdisjoint(selected)):
                others = (x for x in staying if not any(_selects(each, x) for each in kept))
                kept += self._patterns(list(others))
            else:
                kept.append(target)
        return kept

    def _patterns(self, names: list[str]) -> list[str]:
        if len(names) <= _MOST_NAMED:
            return names
        patterns = patterns_of(names, self._names)
        return [self._shortest(each) if each.names[1:] else each.names[0] for each in patterns]

    def _shortest(self, pattern: NamePattern) -> str:
        """`re:.*down_proj$`, where that selects no more than the whole name does."""
        wanted = set(pattern.names)
        for first in reversed(range(1, len(pattern.parts))):
            any_index = frozenset(place - first for place in pattern.any_index)
            target = f"{_REGEX}.*{NamePattern(pattern.parts[first:], any_index).regex}$"
            if (
                not is_index(pattern.parts[first][0])
                and {x for x in self._names if _selects(target, x)} <= wanted
            ):
                return target
        return f"{_REGEX}{pattern.regex}$"

    def arguments(self) -> dict[str, Any]:
        """In the form that the user chose, unless that cannot say them."""
        groups, presets = self._groups, [self._preset_of(each) for each in self._groups]
        if self._form == "groups" or not all(presets) or len(set(presets)) < len(presets):
            unused = (name for n in count() if (name := f"group_{n}") not in self._schemes_as_named)
            names = [each.name if each.name and self._form == "groups" else next(unused) for each in groups]
            tables = (GroupTable(each) for each in groups)
            config: dict[str, Any] = {"config_groups": dict(zip(names, tables, strict=True))}
        elif self._form == "preset" and len(groups) == 1:
            config = {"targets": [*groups[0].targets], "scheme": presets[0]}
        else:
            config = {"scheme": {name: [*each.targets] for name, each in zip(presets, groups, strict=True)}}
        return config | {"ignore": [*self._ignore]}

    def _preset_of(self, group: Group) -> str | None:
        is_as_named = self._form != "groups" and self._schemes_as_named.get(group.name) == group.scheme
        return group.name if is_as_named else group.scheme.preset


def _selects(target: str, name: str) -> bool:
    if not target.startswith(_REGEX):
        return target == name
    try:
        return bool(re.match(target.removeprefix(_REGEX), name))
    except re.error:  # The library never got to it.
        return False
