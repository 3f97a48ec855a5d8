"""Pairs the lines of two texts, at a cost that follows the edits rather than the length of the file."""

from __future__ import annotations

import bisect
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import ne
from typing import NamedTuple

_SIMILAR = 0.5
_MOST_PAIRS = 400
_PIVOTS = 8
_NEAR_LINES = 40


class Stretch(NamedTuple):
    """Line numbers in the old text, and those that they have in the new one."""

    old: range
    new: range

    @property
    def shift(self) -> int:
        return self.new.start - self.old.start


class Alignment:
    """Which line of the new text each line of the old one has become."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        self._old, self._new = old, new
        self.kept = [each for each in _kept(old, new, 1, 1) if each.old]
        """The stretches that are the same to the character, in order."""
        ends = [(1, 1), *((each.old.stop, each.new.stop) for each in self.kept)]
        starts = [*((each.old.start, each.new.start) for each in self.kept), (len(old) + 1, len(new) + 1)]
        self.edited = [
            Stretch(range(end[0], start[0]), range(end[1], start[1]))
            for end, start in zip(ends, starts, strict=True)
            if end[0] < start[0]
        ]
        """What lies between them, apart from mere insertions."""
        self._kept_starts = [each.old.start for each in self.kept]
        self._pairs: dict[Stretch, dict[int, int]] = {}

    def kept_around(self, old_line: int) -> Stretch | None:
        index = bisect.bisect_right(self._kept_starts, old_line) - 1
        return self.kept[index] if index >= 0 and old_line in self.kept[index].old else None

    def new_line(self, old_line: int) -> int | None:
        if kept := self.kept_around(old_line):
            return old_line + kept.shift
        index = bisect.bisect_right(self.edited, old_line, key=lambda each: each.old.start) - 1
        if index < 0 or old_line not in (edited := self.edited[index]).old:
            return None
        if edited not in self._pairs:
            self._pairs[edited] = _paired(_stripped(self._old, edited.old), _stripped(self._new, edited.new))
        found = self._pairs[edited].get(old_line - edited.old.start)
        return None if found is None else edited.new.start + found

    def rewritten(self, old_line: int, words: re.Pattern[str]) -> int | None:
        """The edited line that still has these words, which tell a layer from neighbours that look alike."""
        paired = self.new_line(old_line)
        if not 0 < old_line <= len(self._old) or (paired and words.search(self._new[paired - 1])):
            return paired
        before = bisect.bisect_right(self._kept_starts, old_line) - 1
        middle = paired or old_line + (self.kept[before].shift if before >= 0 else 0)
        near = range(max(0, middle - _NEAR_LINES), min(len(self._new), middle + _NEAR_LINES))
        found = (
            (_likeness(self._old[old_line - 1].strip(), self._new[index].strip()), index + 1)
            for index in near
            if words.search(self._new[index]) and not any(index + 1 in each.new for each in self.kept)
        )
        ratio, line = max(found, default=(0.0, 0))
        return line if ratio >= _SIMILAR else None


def _kept(old: list[str], new: list[str], old_start: int, new_start: int) -> Iterator[Stretch]:
    """Takes what both begin and end with, and splits the rest at a line that both have once."""

    def stretch(in_old: int, in_new: int, length: int) -> Stretch:
        first, second = old_start + in_old, new_start + in_new
        return Stretch(range(first, first + length), range(second, second + length))

    head, tail = _same_ends(old, new)
    yield stretch(0, 0, head)
    old_rest, new_rest = old[head : len(old) - tail], new[head : len(new) - tail]
    if shared := _shared_middle(old_rest, new_rest):
        in_old, in_new, length = shared
        yield from _kept(old_rest[:in_old], new_rest[:in_new], old_start + head, new_start + head)
        yield (middle := stretch(head + in_old, head + in_new, length))
        old_rest, new_rest = old_rest[in_old + length :], new_rest[in_new + length :]
        yield from _kept(old_rest, new_rest, middle.old.stop, middle.new.stop)
    yield stretch(len(old) - tail, len(new) - tail, tail)


def _shared_middle(old: list[str], new: list[str]) -> tuple[int, int, int] | None:
    """Where it starts in each, and its length."""
    for here in range(len(old) // 2, len(old))[:_PIVOTS]:
        if not old[here].strip() or new.count(old[here]) != 1 or old.count(old[here]) != 1:
            continue
        there = new.index(old[here])
        before = _same_start(reversed(old[:here]), reversed(new[:there]), min(here, there))
        after = _same_start(old[here:], new[there:], min(len(old) - here, len(new) - there))
        # Following a short block that was moved far would lose all the lines that it passed.
        if before + after >= min(abs(here - there), abs(len(old) - here - len(new) + there)):
            return here - before, there - before, before + after
    return None


def _same_start(old: Iterable[str], new: Iterable[str], most: int) -> int:
    return min(most, next(compress(count(), map(ne, old, new)), most))


def _same_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    shortest = min(len(old), len(new))
    head = _same_start(old, new, shortest)
    return head, _same_start(reversed(old), reversed(new), shortest - head)


def _stripped(lines: list[str], numbers: range) -> tuple[str, ...]:
    return tuple(map(str.strip, lines[numbers.start - 1 : numbers.stop - 1]))


@lru_cache(maxsize=256)
def _paired(old: tuple[str, ...], new: tuple[str, ...]) -> dict[int, int]:
    """By index. A keystroke changes one edited stretch, and the others come from the cache."""
    head, tail = _same_ends(old, new)
    pairs = [(index, index) for index in range(head)]
    pairs += [(len(old) - n, len(new) - n) for n in range(1, tail + 1)]
    matcher = difflib.SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail], False)
    for tag, *bounds in matcher.get_opcodes():
        before, after = range(head + bounds[0], head + bounds[1]), range(head + bounds[2], head + bounds[3])
        if tag == "equal" or len(before) == len(after) == 1:
            pairs += zip(before, after, strict=True)
        elif 0 < len(before) * len(after) <= _MOST_PAIRS:
            for index in before:
                other = max(after, key=lambda each: _likeness(old[index], new[each]))
                if _likeness(old[index], new[other]) >= _SIMILAR:
                    pairs.append((index, other))
    return dict(pairs)


@lru_cache(maxsize=4096)
def _likeness(old: str, new: str) -> float:
    return difflib.SequenceMatcher(None, old, new).ratio()
