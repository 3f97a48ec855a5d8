"""Decides which override won each layer, and so what each override really did.

A flow says which overrides select a layer and how its library ranks them. The rest is the same for all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from qdqlint.report import Override


class Match(NamedTuple):
    """An override, by its index, that selects a layer."""

    override: int
    rank: Any = 0
    """The lowest wins. Overrides of the same rank win together."""
    is_eligible: bool = True
    """False where the library is known to have passed it over."""


class ConfigChoice(NamedTuple):
    """One place where the library chose among overrides: a layer, or one of its ops."""

    layer: str
    quantized: bool
    matches: Sequence[Match]
    is_quantizable: bool = True
    """If it is not, only the overrides that exclude it count as covering it."""


def winners(matches: Sequence[Match]) -> list[int]:
    best = min((each.rank for each in matches if each.is_eligible), default=None)
    return [each.override for each in matches if each.is_eligible and each.rank == best]


def winner(matches: Sequence[Match]) -> int | None:
    return next(iter(winners(matches)), None)


def strongest(matches: Sequence[Match]) -> int | None:
    """The override that would win if the library passed none over."""
    return min(matches, key=lambda each: each.rank).override if matches else None


def resolve(
    overrides: Sequence[Override],
    choices: Iterable[ConfigChoice],
    why_ignored: Callable[[int, Override], str | None],
    exclusions_agree: bool = False,
) -> tuple[Override, ...]:
    """Fills in `covered`, `taken`, `beaten_by` and `failure`.

    An override that a later one replaced comes with its `beaten_by`. For any other that took no layer,
    `why_ignored` may give a reason, which then stands in place of the override that beat it. If
    `exclusions_agree`, an exclusion has not lost while one of its layers is in float, for whichever reason.
    """
    covered: list[list[tuple[ConfigChoice, list[int]]]] = [[] for _ in overrides]
    for choice in choices:
        won = winners(choice.matches)
        for match in choice.matches:
            if choice.is_quantizable or overrides[match.override].excludes:
                covered[match.override].append((choice, won))

    def resolved(index: int, override: Override) -> Override:
        as_asked = [(each.layer, won) for each, won in covered[index] if each.quantized != override.excludes]
        taken = tuple(dict.fromkeys(layer for layer, won in as_asked if index in won))
        if not taken and override.excludes and exclusions_agree:
            taken = tuple(dict.fromkeys(layer for layer, _ in as_asked))
        names = tuple(dict.fromkeys(each.layer for each, _ in covered[index]))
        override = dataclasses.replace(override, covered=names, taken=taken)
        if taken or override.beaten_by is not None:
            return override
        rival = next((won[0] for _, won in covered[index] if won and index not in won), None)
        override = dataclasses.replace(override, beaten_by=rival)
        failure = why_ignored(index, override)
        return dataclasses.replace(override, beaten_by=None, failure=failure) if failure else override

    return tuple(resolved(index, override) for index, override in enumerate(overrides))
