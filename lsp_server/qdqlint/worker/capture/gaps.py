"""Where a library is not built the way that we expect. The script goes on, and the report says so."""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

from qdqlint.report import Failure, Report
from qdqlint.worker.capture import versions
from qdqlint.worker.capture.run_state import state

_ADVICE = (
    "This is no fault of the script, but figures may be missing or wrong. "
    "Use a tested release, or a newer qdqlint."
)


@dataclass(frozen=True)
class Gap:
    """A name or a behaviour that we rely on, and that the installed release of a library lacks."""

    library: str
    what: str
    flow: str | None = None
    """The one flow that is affected, or `lowering`. None if any may be."""
    traceback: str = ""

    def __str__(self) -> str:
        return f"qdqlint cannot follow {versions.described(self.library)}: {self.what}."


class _Gaps(dict[tuple[str, str | None], Gap]):
    """By what is wrong, and the flow."""


def record(library: str, what: str, flow: str | None = None, error: Exception | None = None) -> None:
    trace = ""
    if error:
        summary = str(error).partition("\n")[0]
        what += f" ({type(error).__name__}: {summary})"
        trace = "".join(traceback.format_exception(error))
    state().part(_Gaps).setdefault((what, flow), Gap(library, what, flow, trace))


def disclosed(report: Report, final: bool, more: Iterable[Gap] = ()) -> Report:
    """A gap that may have changed the results is the report's failure, and any other is a note.

    Where a library is too old, the failure says that in place of the gaps that follow from it.
    """
    gaps = [*state().part(_Gaps).values(), *more]
    notes = (*versions.untested(), *dict.fromkeys(map(str, gaps)))
    conversions = tuple(dataclasses.replace(each, notes=(*each.notes, *notes)) for each in report.conversions)
    lowerings = tuple(dataclasses.replace(each, notes=(*each.notes, *notes)) for each in report.lowerings)
    report = dataclasses.replace(report, runs=conversions, lowerings=lowerings)

    failure = report.failure
    too_old = versions.too_old()
    if failure and failure.kind != "internal":
        failure = dataclasses.replace(failure, message=_joined(failure.message, *too_old))
        return dataclasses.replace(report, failure=failure)
    flows = {None, *(each.flow for each in conversions), *("lowering" for _ in lowerings)}
    # Without results, nothing tells which flow the script took.
    is_empty = (final or failure) and not report.has_results
    causes = [gap for gap in gaps if is_empty or gap.flow in flows]
    traces = "".join([*(gap.traceback for gap in causes), failure.traceback if failure else ""])
    if too_old and (causes or failure or is_empty):
        advice = f"Upgrade it for {sys.executable}, or choose another interpreter (the `python` setting)."
        failure = Failure("environment", " ".join([*too_old, advice]), None, traces)
    elif causes:
        failure = Failure("internal", " ".join([*dict.fromkeys(map(str, causes)), _ADVICE]), None, traces)
    elif failure:
        failure = dataclasses.replace(failure, message=_joined(failure.message, *versions.untested()))
    return dataclasses.replace(report, failure=failure)


def _joined(message: str, *sentences: str) -> str:
    return " ".join([message.removesuffix(".") + ".", *sentences]) if sentences else message
