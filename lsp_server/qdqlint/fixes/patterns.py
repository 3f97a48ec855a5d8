"""Says many layer names in a few patterns, each of which selects exactly its own names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, product

from qdqlint.report import Conversion

_Parts = tuple[tuple[str, ...], ...]
_MOST_LISTED = 6
_WIDEST_REGEX = 68
"""Leaves room on its line for the config."""
_WIDEST_WHOLE_LIST = 24


@dataclass(frozen=True)
class NamePattern:
    """The names that take one of the choices at each place between two dots."""

    parts: _Parts
    any_index: frozenset[int] = frozenset()
    """The places whose choices are all the numbers that the model has there."""

    @property
    def names(self) -> list[str]:
        return [".".join(each) for each in product(*self.parts)]

    @property
    def regex(self) -> str:
        places = enumerate(self.parts)
        return r"\.".join(r"\d+" if place in self.any_index else _regex(each) for place, each in places)

    def __str__(self) -> str:
        """For a reader: `layers.*.{q,k,v}_proj`, `layers.{0-3,29}.mlp`."""
        places = enumerate(self.parts)
        return ".".join("*" if place in self.any_index else _braces(each) for place, each in places)


def module_names(conversion: Conversion) -> set[str]:
    """All that a pattern could select by mistake."""
    of_layers = (name for layer in conversion.layers for name in (layer.fqn, layer.module))
    return {*conversion.modules, *(module.name for module in conversion.tree), *of_layers}


def patterns_of(names: Iterable[str], among: Collection[str] = ()) -> list[NamePattern]:
    """In the order of the names. Without `among`, all names of the model, every index is listed."""
    return [_widened(part, among) for each in _all_merged(tuple(names)) for part in _short(each, among)]


@lru_cache(maxsize=8)
def _all_merged(names: tuple[str, ...]) -> Sequence[_Parts]:
    """A fix's title and its edit ask for the same names."""
    found: list[_Parts] = [tuple((part,) for part in name.split(".")) for name in dict.fromkeys(names)]
    places = range(max(map(len, found), default=0))
    # The same place in each block first, then neighbours such as q, k and v.
    for are_indices in (True, False):
        for place in reversed(places):
            found = _merged(found, place, are_indices)
    return found


def _merged(patterns: Sequence[_Parts], place: int, are_indices: bool) -> list[_Parts]:
    groups: dict[object, list[_Parts]] = defaultdict(list)
    for parts in patterns:
        can_merge = place < len(parts) and is_index(parts[place][0]) == are_indices
        rest = tuple(map(frozenset, parts[:place] + parts[place + 1 :]))
        groups[rest if can_merge else (None, parts)].append(parts)
    merged = []
    for first, *others in groups.values():
        if not others:
            merged.append(first)
            continue
        choices = [choice for each in (first, *others) for choice in each[place]]
        merged.append(_having(first, place, sorted(choices, key=int) if are_indices else choices))
    return merged


def _having(parts: _Parts, place: int, choices: Sequence[str]) -> _Parts:
    return (*parts[:place], tuple(choices), *parts[place + 1 :])


def _short(parts: _Parts, among: Collection[str]) -> Iterator[_Parts]:
    """Halves the long lists of a pattern until it fits on a line. Long names alone are no reason to."""
    pattern = _widened(parts, among)
    long = (place for place, each in enumerate(parts) if each[1:] and len(_regex(each)) > _WIDEST_WHOLE_LIST)
    listed = [place for place in long if place not in pattern.any_index]
    if len(pattern.regex) <= _WIDEST_REGEX or not listed:
        yield parts
        return
    place = max(listed, key=lambda each: len(_regex(parts[each])))
    half = len(parts[place]) // 2
    for choices in (parts[place][:half], parts[place][half:]):
        yield from _short(_having(parts, place, choices), among)


def _widened(parts: _Parts, among: Collection[str]) -> NamePattern:
    pattern = NamePattern(parts)
    for place, choices in enumerate(parts):
        if among and choices[1:] and is_index(choices[0]):
            wider = NamePattern(parts, pattern.any_index | {place})
            if set(filter(re.compile(wider.regex).fullmatch, among)) <= set(pattern.names):
                pattern = wider
    return pattern


def is_index(part: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]*", part))


def runs_of(numbers: Iterable[int]) -> list[range]:
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def _ranges(numbers: Iterable[int], separator: str) -> str:
    texts = (f"{run[0]}-{run[-1]}" if run[2:] else separator.join(map(str, run)) for run in runs_of(numbers))
    return separator.join(texts)


def _factored(choices: Sequence[str]) -> tuple[Sequence[str], str]:
    """`q`, `k` and `_proj` for `q_proj` and `k_proj`."""
    ending = "".join(choices[0].rpartition("_")[1:])
    if ending.startswith("_") and all(each.endswith(ending) and each != ending for each in choices):
        return [each.removesuffix(ending) for each in choices], ending
    return choices, ""


def _regex(choices: Sequence[str]) -> str:
    if not choices[1:]:
        return re.escape(choices[0])
    if is_index(choices[0]) and len(choices) > _MOST_LISTED:
        tens = groupby(map(int, choices), lambda number: number // 10)
        digits = ((ten or "", _ranges((number % 10 for number in each), "")) for ten, each in tens)
        texts = [f"{ten}[{last}]" if last[1:] else f"{ten}{last}" for ten, last in digits]
        return f"({'|'.join(texts)})" if texts[1:] else texts[0]
    starts, ending = _factored(choices)
    return f"({'|'.join(map(re.escape, starts))}){re.escape(ending)}"


def _braces(choices: Sequence[str]) -> str:
    if not choices[1:]:
        return choices[0]
    if is_index(choices[0]):
        return f"{{{_ranges(map(int, choices), ',')}}}"
    starts, ending = _factored(choices)
    return f"{{{','.join(starts)}}}{ending}"
