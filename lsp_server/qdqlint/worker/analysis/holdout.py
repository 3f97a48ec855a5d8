"""Divides the batches between choosing a plan and judging it. Batches are named by their seeds."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from qdqlint.report.sample import Sample

_MOST_SAMPLES = 256


def planning_seeds(measured: Collection[int], calibrated: Collection[int], on_noise: bool) -> frozenset[int]:
    """Half of the measured batches: calibration's first, unless those are noise and the script has others."""
    others = [seed for seed in measured if seed not in calibrated]
    pool = sorted(
        others if on_noise and others else measured, key=lambda seed: (seed not in calibrated, seed)
    )
    return frozenset(pool[: (len(pool) + 1) // 2])


def marked_samples(
    by_seed: Mapping[int, Sequence[Sample]],
    planning: Collection[int],
    calibrated: Collection[int],
    fitted: Mapping[int, Sequence[bool]] | None = None,
) -> tuple[Sample, ...]:
    """Calibration's batches are held back only where the script has no others to judge by.

    For a repaired model, `fitted` tells for the rows of each batch whether a repair was fitted to them.
    """
    unused = {seed for seed in by_seed if seed not in planning}
    held_back = unused.difference(calibrated) or unused

    def is_fitted(seed: int, start: int, count: int) -> bool:
        rows = (fitted or {}).get(seed, ())
        has_the_same_rows = len(rows) == sum(each.rows for each in by_seed[seed])
        return any(rows[start : start + count] if has_the_same_rows else rows)

    samples = [
        dataclasses.replace(
            sample,
            is_held_back=seed in held_back,
            is_fitted=is_fitted(seed, row, sample.rows),
            place=(seed, row),
        )
        for seed in sorted(by_seed)
        for sample, row in zip(
            by_seed[seed], accumulate((x.rows for x in by_seed[seed]), initial=0), strict=False
        )
    ]
    width = len(samples) // _MOST_SAMPLES + 1
    parts = ([each for each in samples if each.is_held_back == flag] for flag in (False, True))
    joined = [_joined(part[start : start + width]) for part in parts for start in range(0, len(part), width)]
    return tuple(joined if fitted is None else _holding_back_unfitted(joined))


def _holding_back_unfitted(samples: Sequence[Sample]) -> list[Sample]:
    has_own = any(each.is_held_back and not each.is_fitted for each in samples)
    return [
        dataclasses.replace(each, is_held_back=not each.is_fitted and (each.is_held_back or not has_own))
        for each in samples
    ]


def _joined(samples: Sequence[Sample]) -> Sample:
    names = "rows", "signal", "noise", "predictions", "agreeing", "divergence"
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in samples) for name in names}
    return dataclasses.replace(samples[0], is_fitted=any(each.is_fitted for each in samples), **sums)
