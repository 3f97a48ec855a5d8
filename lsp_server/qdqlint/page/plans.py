"""The fixes that the page lets the user choose from, and what the last search tried."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from qdqlint.page.diffs import diff_of
from qdqlint.page.plain import Json, figure
from qdqlint.page.subject import Subject
from qdqlint.report import Conversion
from qdqlint.session.fixing.choices import Choice
from qdqlint.session.record import Record
from qdqlint.source.edits import FileEdit
from qdqlint.source.saving import NotSavedError, patch

_MOST_PASTED_BYTES = 16 << 10
_NOT_PASTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]|^--- a/\.\./", re.MULTILINE)
"""What a terminal would act on or change, and a file that `git apply` would refuse."""


def plans_of(subject: Subject, index: int, needs_a_fix: bool) -> list[Json]:
    """None is urged on a model that has no problem."""
    choices = subject.choices[index] if subject.choices else ()
    return [_plan(subject, each) | {"isBest": each.is_best and needs_a_fix} for each in choices]


def _plan(subject: Subject, choice: Choice) -> Json:
    script, offer, command = subject.view.report.script, choice.offer, subject.fix_command
    return {
        "id": choice.id,
        "title": choice.title,
        "effect": choice.effect,
        "isMeasured": choice.is_measured,
        "notMeasured": offer.not_measured,
        "hasRepairs": offer.has_repairs,
        "isOnCurve": choice.is_on_curve,
        "bytes": choice.packed_bytes,
        "sqnr": figure(choice.sqnr_db),
        "kl": figure(choice.kl_divergence),
        "obstacle": choice.obstacle,
        "snippet": offer.obstacle.snippet if offer.obstacle else None,
        "diffs": [diff_of(x.path, None if x.is_new else x.before, x.after, script) for x in choice.edits],
        "fixCommand": command(*choice.fix_arguments)
        if command and choice.fix_arguments is not None
        else None,
        "patchCommand": patch_command(choice.edits) if command else None,
    }


def patch_command(edits: Sequence[FileEdit]) -> str | None:
    """For a POSIX shell in the working directory. None if pasting it would not give these very edits."""
    try:
        data = b"".join(map(patch, edits))
    except NotSavedError:
        return None
    text = data.decode(errors="replace")
    if not 0 < len(data) <= _MOST_PASTED_BYTES or _NOT_PASTABLE.search(text) or os.name != "posix":
        return None
    return f"git apply <<'PATCH'\n{text}PATCH\n"  # Each line of a patch starts with a sign, so none ends it.


def search_of(record: Record | None, index: int, conversion: Conversion) -> Json | None:
    searches = record.searches if record else ()
    found = next((each for each in searches if (each.run, each.model) == (index, conversion.model)), None)
    if not (record and found):
        return None
    return {
        "target": {"sqnr": found.target_sqnr_db, "kl": found.target_kl},
        "isEarlier": found.results_at != record.created_at,
        "points": [
            {
                "title": point.change or "No change",
                "bytes": point.weight_bytes,
                "sqnr": figure(point.sqnr_db),
                "kl": figure(point.kl_divergence),
                "meetsGoal": point.meets_goal,
                "isChosen": point.chosen,
            }
            for point in found.points
        ],
    }
