"""The planned fixes of a record, in the form in which the cache keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from qdqlint.fixes.estimates import EstimatedEffect, ModelFixes
from qdqlint.report.serialization import MalformedError, from_plain, plain_writer
from qdqlint.rules.fix_types import SetConfig

_to_plain = plain_writer(omitted={"positions"})


@dataclass(frozen=True)
class _Stored:
    """`ModelFixes` without the mapping, whose keys are no strings."""

    index: int
    same_size: tuple[EstimatedEffect, ...]
    step_up: tuple[EstimatedEffect, ...]
    repaired: tuple[tuple[SetConfig, tuple[EstimatedEffect, float]], ...]


def plans_to_plain(plans: dict[int, ModelFixes]) -> Any:
    def stored(index: int, fixes: ModelFixes) -> _Stored:
        repaired = tuple((fix, each) for fix, each in fixes.repaired.items() if isinstance(fix, SetConfig))
        return _Stored(index, fixes.same_size, fixes.step_up, repaired)

    return _to_plain([stored(*each) for each in plans.items()])


def plans_from_plain(data: Any) -> dict[int, ModelFixes] | None:
    """None for anything else."""
    try:
        stored = from_plain(tuple[_Stored, ...], data)
    except MalformedError:
        return None
    return {each.index: ModelFixes(each.same_size, each.step_up, dict(each.repaired)) for each in stored}
