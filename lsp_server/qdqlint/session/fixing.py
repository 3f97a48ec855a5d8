"""`fix`: searches each conversion of a script that misses a target, and joins the edits."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from qdqlint.fixes import lowering, spelling
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.search import Goal, Point, Search
from qdqlint.fixes.verdict import change, failure_of, others_changed
from qdqlint.fixes.workspace import NotEditableError, Workspace
from qdqlint.printable import printable
from qdqlint.report import Conversion, Location, Report
from qdqlint.report.messages import Depth
from qdqlint.rules.wording import counted, decibels, listed, number, percent, size
from qdqlint.session.controlled_trials import run_trial, with_line
from qdqlint.session.diagnosis import Diagnosis
from qdqlint.session.disk import on_disk
from qdqlint.session.searches import Searched
from qdqlint.session.session import Session
from qdqlint.session.view import View
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.edits import FileEdit, TextEdit
from qdqlint.source.text import Position, Source, Span, parsed

REST_NOT_RUN = "Trials end once the model is measured, so the rest of the script was not run with this edit"
_MOST_NAMES = 12
_MOST_REASONS = 5


class CannotFixError(Exception):
    """The search cannot start or go on, or its result does not hold. Its text says why, and where."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(f"{location.path}:{location.line}: {message}" if location else message)
        self.message = message
        self.location = location


@dataclass(frozen=True)
class Outcome:
    reached: bool
    edits: list[FileEdit]
    """Those of the best result, whether or not it reaches the target."""
    summary: list[str]


def goal_of(settings: Settings, target_sqnr_db: float | None, target_metric: float | None) -> Goal:
    if target_metric is None:
        target = settings.sqnr_threshold_db if target_sqnr_db is None else target_sqnr_db
        return Goal(target, lambda run: run.output.sqnr_db, is_sqnr=True)
    if settings.metric:
        return Goal(
            target_metric, lambda run: run.output.quantized_metric, maximize=settings.metric_goal == "max"
        )
    return Goal(target_metric, lambda run: run.output.top1_agreement)


def bring_up_to_date(
    session: Session, callbacks: RunCallbacks, changed: Callable[[], None] = lambda: None, anew: bool = False
) -> None:
    """Gives the session the results that a `Fixer` needs, and changes no file of the user's."""
    if obstacle := session.obstacle_to_protection():
        raise CannotFixError(f"The script was not run, because {obstacle}.")
    session.prepare_to_fix(callbacks, changed, anew)
    report = session.failed or (session.record and session.record.report)
    if report and report.failure:
        raise CannotFixError(report.failure.message, report.failure.location)


class Fixer:
    """`session` must have results for the files as they are on disk."""

    def __init__(self, session: Session, goal: Goal, callbacks: RunCallbacks) -> None:
        assert session.record
        self._session = session
        self._goal = goal
        self._callbacks = callbacks
        self._first = self._report = session.record.report
        self._results_at = session.record.created_at
        self._original = {path: source for path in self._first.sources if (source := on_disk(path))}
        self._edited_sources: dict[str, str] = {}
        self._obstacle: NotEditableError | None = None
        self._attempts = 0
        self._failures: Counter[str] = Counter()
        self._search: Search | None = None

    def search(self) -> Outcome:
        self._check_start()
        summary = []
        for index in range(len(self._first.conversions)):
            if not self._goal.is_met(self._report.conversions[index]):
                summary += self._search_run(index)
        for before, after in zip(self._first.conversions, self._report.conversions, strict=True):
            summary.append(_comparison(before, after, named=len(self._first.conversions) > 1))
        summary += [f"The edit {move}." for move in lowering.moves(self._first, self._report)]
        summary += self._failed_trials()
        self._check_texts()
        summary = [printable(line) for line in summary]
        reached = all(map(self._goal.is_met, self._report.conversions))
        if not reached and self._obstacle:
            summary.append(printable(f"Some swaps cannot be written for you: {self._obstacle}."))
            summary.append(self._obstacle.snippet)
        edits = [_difference(path, self._original[path], text) for path, text in self._edited_sources.items()]
        return Outcome(reached, edits, summary)

    def verify_to_end(self) -> None:
        """Runs the whole script with the edit that `search` found."""
        self._callbacks.progress("Running the edited script to its end", None)
        trial = run_trial(self._session, self._edited_sources, self._callbacks, to_end=True)
        if failure := trial.unrelated or trial.report.failure:
            raise CannotFixError(
                f"The edited script does not run to its end. {failure.message}", failure.location
            )
        self._check_texts()

    def best_so_far(self) -> list[str]:
        """For a search that was interrupted."""
        if not self._search or (best := self._search.best_so_far()) is self._search.start:
            return []
        start = self._search.start.run
        lines = (
            f"{best.plan.title(start)}.",
            _comparison(start, best.run, named=len(self._first.conversions) > 1),
        )
        return [printable(line) for line in lines]

    def _failed_trials(self) -> list[str]:
        if not self._failures:
            return []
        reasons = self._failures.most_common(_MOST_REASONS)
        lines = [f"  {reason} ({counted(count, 'trial')})" for reason, count in reasons]
        if others := len(self._failures) - len(reasons):
            lines.append(f"  and {counted(others, 'other reason')}")
        return [f"{self._failures.total()} of {counted(self._attempts, 'trial')} failed:", *lines]

    def _check_start(self) -> None:
        for run in self._first.conversions:
            if run.calibration and run.calibration.fault:
                raise CannotFixError(
                    f"{run.name} is badly calibrated, which no swap can mend; see `qdqlint check`."
                )
            if self._goal.measure(run) is None:
                what = "output SQNR" if self._goal.is_sqnr else "metric: name one in the `metric` setting"
                raise CannotFixError(" ".join([f"{run.name} has no {what}.", *run.notes]))

    def _check_texts(self) -> None:
        """Trials read from the disk whatever they do not edit."""
        for path, then in self._original.items():
            if not ((now := on_disk(path)) and anchors(then, now).same_meaning):
                raise CannotFixError(f"{path} changed during the search, so its result was dropped.")
        if changed := self._session.changed_input():
            raise CannotFixError(f"{changed} changed during the search, so its result was dropped.")

    def _search_run(self, index: int) -> list[str]:
        if self._edited_sources:
            self._report = self._repeated(self._edited_sources, "candidates")
        start = self._report.conversions[index]
        self._search = search = Search(Point(Plan(index), start), self._goal, self._attempt, self._can_spell)
        best = search.best()
        self._session.keep_search(Searched.of(search, best, self._results_at))
        if best.run is start:
            return []
        edited_sources = self._spelled(best.plan)
        self._report, self._edited_sources = self._repeated(edited_sources, "output"), edited_sources
        steps = best.plan.steps(start, _MOST_NAMES)
        if not best.plan.everywhere and (others := others_changed(best.plan, start, best.run)):
            steps.append(f"these rules also change {listed(others, _MOST_NAMES)}")
        return [step[:1].upper() + step[1:] + "." for step in steps]

    def _trial(self, edited_sources: dict[str, str], callbacks: RunCallbacks, depth: Depth) -> Report:
        trial = run_trial(self._session, edited_sources, callbacks, depth)
        if trial.unrelated:
            raise CannotFixError(trial.unrelated.message, trial.unrelated.location)
        return trial.report

    def _repeated(self, edited_sources: dict[str, str], depth: Depth) -> Report:
        """A trial of an edit that has worked before."""
        trial = self._trial(edited_sources, self._callbacks, depth)
        if reason := failure_of(self._first, trial):
            location = trial.failure.location if trial.failure else None
            raise CannotFixError(f"The best edit did not hold in a second run: {reason}", location)
        return trial

    def _spelled(self, plan: Plan) -> dict[str, str]:
        def texts(path: str) -> Source | None:
            return (
                parsed(self._edited_sources[path])
                if path in self._edited_sources
                else self._original.get(path)
            )

        view = View(Diagnosis(self._report, self._session.settings), texts)
        edits = spelling.spell(
            plan, self._report, Workspace(view.source, view.move), self._session.settings.candidates
        )
        return self._edited_sources | {edit.path: edit.after for edit in edits}

    def _can_spell(self, plan: Plan) -> bool:
        try:
            return self._spelled(plan) != self._edited_sources
        except NotEditableError as error:
            self._obstacle = self._obstacle or error
            return False

    def _attempt(self, plan: Plan, depth: Depth) -> Conversion | None:
        self._attempts += 1
        what = printable(", and ".join(plan.steps(self._report.conversions[plan.run], most_names=2)))
        self._callbacks.progress(f"Trial {self._attempts}: {what}", None)
        quiet = RunCallbacks(cancelled=self._callbacks.cancelled)
        trial = self._trial(self._spelled(plan), quiet, depth)
        if reason := failure_of(self._first, trial):
            self._failures[with_line(reason, trial.failure.location if trial.failure else None)] += 1
            self._callbacks.progress(f"Trial {self._attempts}: failed", None)
            return None
        run = trial.conversions[plan.run]
        self._callbacks.progress(f"Trial {self._attempts}: {decibels(run.output.sqnr_db)}", None)
        return run


def _comparison(before: Conversion, after: Conversion, named: bool) -> str:
    old, new = before.output, after.output
    parts = [change(old.sqnr_db, new.sqnr_db), size(after.weight_bytes - before.weight_bytes, signed=True)]
    if old.quantized_metric is not None and new.quantized_metric is not None and old.float_metric is not None:
        before_after = f"{number(old.quantized_metric)} → {number(new.quantized_metric)}"
        parts.append(f"metric {before_after} (float: {number(old.float_metric)})")
    elif old.top1_agreement is not None:
        parts.append(f"top-1 agreement {percent(old.top1_agreement)} → {percent(new.top1_agreement)}")
    return f"{before.name if named else 'Measured'}: {', '.join(parts)}."


def _difference(path: str, before: Source, after: str) -> FileEdit:
    """Whole lines, so that an editor keeps its cursor and its folds."""
    new = Source(after)
    edits = []
    for tag, first, last, start, end in difflib.SequenceMatcher(
        None, before.lines, new.lines, False
    ).get_opcodes():
        if tag != "equal":
            text = after[new.offset(Position(start + 1, 0)) : new.offset(Position(end + 1, 0))]
            edits.append(TextEdit(Span(Position(first + 1, 0), Position(last + 1, 0)), text))
    edit = FileEdit(path, before.text, tuple(edits))
    whole = TextEdit(Span(Position(1, 0), before.position(len(before.text))), after)
    return edit if edit.after == after else FileEdit(path, before.text, (whole,))
