"""How long the error of a run is still worth showing, while no other run has taken its place."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from qdqlint.report import Location, Report
from qdqlint.report.messages import Milestone
from qdqlint.session.disk import on_disk
from qdqlint.session.freshness.conditions import Conditions
from qdqlint.source.anchors import anchors
from qdqlint.source.text import Source
from qdqlint.source.yaml_source import source_of

_REMARK = "(from your last run; runs on save end before this line)"


@dataclass(frozen=True)
class FailedState:
    """The saved code and the conditions when a run failed. Any change of them may have mended it."""

    texts: dict[str, Source | None]
    conditions: Conditions

    @staticmethod
    def of(report: Report, conditions: Conditions) -> FailedState:
        return FailedState({path: on_disk(path) for path in report.sources}, conditions)

    def still_holds(self, conditions: Conditions) -> bool:
        pairs = ((then, on_disk(path)) for path, then in self.texts.items())
        is_same = (anchors(then, now).same_meaning if then and now else then is now for then, now in pairs)
        return not conditions.difference(self.conditions) and all(is_same)


def late_failure(report: Report) -> Report | None:
    """The script's own error after its results, which a run that ends at the milestone will not reach."""
    failure = report.failure
    if not (failure and failure.kind in ("raised", "crashed") and (where := failure.location)):
        return None
    calls = [each.location for each in report.conversions]
    calls += [stage.location for lowering in report.lowerings for stage in lowering.stages]
    is_reached = any(each and (each.path, each.line) == (where.path, where.line) for each in calls)
    if is_reached or where.path not in report.sources:
        return None
    remarked = replace(failure, message=f"{failure.message} {_REMARK}")
    return Report(report.script, failure=remarked, sources={where.path: report.sources[where.path]})


def has_reached(milestone: Milestone, reached: Milestone) -> bool:
    """A run that falls short of its milestone goes on to the script's end."""
    counts = ("conversions", "inputs", "lowerings")
    return all(getattr(reached, name) >= getattr(milestone, name) for name in counts)


def is_rewritten(failed: Report) -> bool:
    """Whether the statement of a late failure differs in the saved file."""
    where = failed.failure.location if failed.failure else None
    assert where
    then, now = source_of(where.path, failed.sources[where.path]), on_disk(where.path)
    if not now:  # The script may have generated it, and nobody has mended it.
        return False
    if not (moved := anchors(then, now).move(where)):
        return True
    if not now.tree:
        return now.line(moved.line) != then.line(where.line)
    return _statement_at(then, where) != _statement_at(now, moved)


def _statement_at(source: Source, place: Location) -> str | None:
    statements = (node for node in source.nodes if isinstance(node, ast.stmt))
    around = [each for each in statements if each.lineno <= place.line <= (each.end_lineno or 0)]
    return ast.dump(around[-1]) if around else None
