"""How figures and lists read in messages."""

from __future__ import annotations

import os
from collections.abc import Sequence

from qdqlint.report import Location, WipedSlices

_AGE_UNITS = ((86400, "day"), (3600, "hour"), (60, "minute"))


def decibels(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f} dB".replace("-0.0", "0.0")


def percent(share: float | None) -> str:
    if share is None:
        return "–"
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio < 10 else f"{number(round(ratio))}×"


def size(count: float, signed: bool = False) -> str:
    larger = ((1 << 30, "GB"), (1 << 20, "MB"))
    unit, name = next((each for each in larger if abs(count) >= each[0]), (1 << 10, "KB"))
    return f"{count / unit:{'+' * signed}.1f} {name}".replace("-0.0", "+0.0")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def with_line(message: str, location: Location | None) -> str:
    return f"{os.path.basename(location.path)}:{location.line}: {message}" if location else message


def index_ranges(indices: Sequence[int]) -> str:
    ranges: list[list[int]] = []
    for index in indices:
        if ranges and ranges[-1][-1] == index - 1:
            ranges[-1][1:] = [index]
        else:
            ranges.append([index])
    return listed(["–".join(map(str, each)) for each in ranges])


def slices(wiped: WipedSlices) -> str:
    where = "the output" if wiped.output == "output" else wiped.output
    if wiped.dim is None:
        return where
    noun = ("channel" if wiped.dim == 1 else "column") + "s" * (len(wiped.indices) > 1)
    return f"{noun} {index_ranges(wiped.indices)} of {where}"


def age(seconds: float) -> str:
    for unit, name in _AGE_UNITS:
        if seconds >= unit:
            return f"{counted(int(seconds // unit), name)} ago"
    return "just now"


def seconds_until_next_age(seconds: float) -> float:
    """How long `age` goes on reading the same."""
    unit = next((unit for unit, _ in _AGE_UNITS if seconds >= unit), None)
    return unit - seconds % unit if unit else _AGE_UNITS[-1][0] - seconds
