"""Says many layer names in a few globs, for `fnmatch`."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fnmatch import translate

from qdqlint.fixes.patterns import is_index
from qdqlint.report.module_names import joined

_CHARACTER = re.compile(r"\[.+?\]|.")


def globs_of(names: Sequence[str], others: Collection[str], member: str = "") -> list[str]:
    """They match each of `names` and none of `others`. With a `member`, they match that part of each."""

    def whole(name: str) -> str:
        return name + member.lstrip("*") if name == "*" else joined(name, member)

    selections = {}
    for wide in dict.fromkeys(each for name in names for each in _wider(name)):
        matches = re.compile(translate(whole(wide))).match
        if not any(matches(whole(other)) for other in others):
            selections[wide] = {name for name in names if matches(whole(name))}
    left, found = set(names), []
    while useful := {wide: count for wide, each in selections.items() if (count := len(each & left)) > 1}:
        found.append(best := max(useful, key=useful.__getitem__))
        left -= selections[best]
    found += [glob.escape(name) for name in names if name in left]
    return list(map(whole, _merged(found)))


def _wider(name: str) -> Iterator[str]:
    """Of two that select the same, the earlier reads better."""
    parts = list(map(glob.escape, name.split(".")))
    yield "*"
    in_each_block = ["*" if is_index(part) else part for part in parts]
    for start in reversed(range(1, len(parts))):
        if not is_index(parts[start]):
            yield "*" + ".".join(in_each_block[start:])
    yield ".".join(in_each_block)
    if "_" in parts[-1]:
        yield f"*_{parts[-1].rpartition('_')[2]}"
    for end in reversed(range(1, len(parts))):
        yield ".".join([*parts[:end], "*"])
        yield ".".join([*in_each_block[:end], "*"]).replace("*.*", "*")


def _merged(globs: Sequence[str]) -> list[str]:
    """Those that differ in one digit, or in the first letter of a part, become one with a set there."""
    found = [tuple(_CHARACTER.findall(each)) for each in globs]
    for place in reversed(range(max(map(len, found), default=0))):
        groups = defaultdict(list)
        for each in found:
            here, following = "".join(each[place : place + 1]), "".join(each[place + 1 : place + 2])
            can_merge = here.isdigit() or (here.isalpha() and following == "_")
            groups[(each[:place], each[place + 1 :]) if can_merge else (each, None)].append(here)
        found = [
            start if end is None else (*start, f"[{''.join(here)}]" if here[1:] else here[0], *end)
            for (start, end), here in groups.items()
        ]
    return ["".join(each) for each in found]
