"""What `qdqlint fix` does, on the command line and in the editor."""

from __future__ import annotations

import difflib
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from qdqlint.fixes import lowering_effects
from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.controls import breakage
from qdqlint.fixes.effects import figures_changed, others_changed
from qdqlint.fixes.search import Goal, Search
from qdqlint.fixes.titles import config_title, phrases
from qdqlint.fixes.writing import edits_for
from qdqlint.printable import printable
from qdqlint.report import Conversion, Location, Output, Report
from qdqlint.report.messages import Depth
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import capitalized, counted, decibels, listed, number, percent, with_line
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.permission import obstacle_to_protection
from qdqlint.session.session import Session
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
        self.location = location


@dataclass(frozen=True)
class FixResult:
    """The edit that `fix` found, and the lines that tell the user of it."""

    reached: bool
    edits: list[FileEdit]
    """Those of the best result, whether or not it reaches the target."""
    summary: list[str]


def goal_of(settings: Settings, target_sqnr_db: float | None, target_metric: float | None) -> Goal:
    if target_metric is None:
        target = settings.sqnr_threshold_db if target_sqnr_db is None else target_sqnr_db
        return Goal(target, attrgetter("output.sqnr_db"), is_sqnr=True)
    if settings.metric:
        return Goal(
            target_metric, attrgetter("output.quantized_metric"), maximize=settings.metric_goal == "max"
        )
    return Goal(target_metric, lambda conversion: _agreement(conversion.output))


def _agreement(output: Output) -> float | None:
    return output.next_token_agreement if output.top1_agreement is None else output.top1_agreement


def bring_up_to_date(session: Session, callbacks: RunCallbacks, anew: bool = False) -> None:
    """Gives the session the results that a `Fixer` needs, and changes no file of the user's."""
    if obstacle := obstacle_to_protection(session.record, session.settings):
        raise CannotFixError(f"The script was not run, because {obstacle}.")
    session.prepare_to_fix(callbacks, anew)
    if (report := session.last_report) and report.failure:
        raise CannotFixError(report.failure.message, report.failure.location)


class Fixer:
    """Searches each conversion that misses the goal, and joins the edits. It needs fresh results."""

    def __init__(self, session: Session, goal: Goal, callbacks: RunCallbacks) -> None:
        assert session.record
        self._session = session
        self._goal = goal
        self._callbacks = callbacks
        self._baseline = self._report = session.record.report
        self._record = session.record
        self._trials = TrialRunner(session)
        self._original = {path: source for path in self._baseline.sources if (source := on_disk(path))}
        self._edited: dict[str, str] = {}
        self._obstacle: NotEditableError | None = None
        self._attempts = 0
        self._failures: Counter[str] = Counter()
        self._search: Search | None = None

    def search(self) -> FixResult:
        self._check_start()
        summary = []
        for index in range(len(self._baseline.conversions)):
            if not self._goal.is_met(self._report.conversions[index]):
                summary += self._search_conversion(index)
        summary += map(self._comparison, self._baseline.conversions, self._report.conversions)
        summary += [f"The edit {move}." for move in lowering_effects.moves(self._baseline, self._report)]
        summary += self._failed_trials()
        self._check_texts()
        summary = [printable(line) for line in summary]
        reached = all(map(self._goal.is_met, self._report.conversions))
        if not reached and self._obstacle:
            summary.append(printable(f"Some swaps cannot be written for you: {self._obstacle}."))
            summary.append(self._obstacle.snippet)
        edits = [_difference(path, self._original[path], text) for path, text in self._edited.items()]
        return FixResult(reached, edits, summary)

    def verify_to_end(self) -> None:
        """Runs the whole script with the edit that `search` found."""
        self._callbacks.progress("Running the edited script to its end", None)
        trial = self._trials.run(self._edited, self._callbacks, to_end=True)
        if failure := trial.unrelated_failure or trial.report.failure:
            raise CannotFixError(
                f"The edited script does not run to its end. {failure.message}", failure.location
            )
        self._check_texts()

    def best_so_far(self) -> list[str]:
        """For a search that was interrupted."""
        if not self._search:
            return []
        start, (fix, result) = self._search.start, self._search.best()
        lines = f"{config_title(fix, start)}.", self._comparison(start, result)
        return [] if result is start else [printable(line) for line in lines]

    def _failed_trials(self) -> list[str]:
        if not self._failures:
            return []
        reasons = self._failures.most_common(_MOST_REASONS)
        lines = [f"  {reason} ({counted(count, 'trial')})" for reason, count in reasons]
        if others := len(self._failures) - len(reasons):
            lines.append(f"  and {counted(others, 'other reason')}")
        return [f"{self._failures.total()} of {counted(self._attempts, 'trial')} failed:", *lines]

    def _check_start(self) -> None:
        for each in self._baseline.conversions:
            if each.calibration and each.calibration.fault:
                raise CannotFixError(
                    f"{each.name} is badly calibrated, which no swap can mend; see `qdqlint check`."
                )
            if self._goal.measure(each) is None:
                what = "output SQNR" if self._goal.is_sqnr else "metric: name one in the `metric` setting"
                raise CannotFixError(" ".join([f"{each.name} has no {what}.", *each.notes]))

    def _check_texts(self) -> None:
        """Trials read from the disk whatever they do not edit."""
        for path, then in self._original.items():
            if not ((now := on_disk(path)) and anchors(then, now).same_meaning):
                raise CannotFixError(f"{path} changed during the search, so its result was dropped.")
        if changed := self._record.changed_input(self._session.ignored):
            raise CannotFixError(f"{changed} changed during the search, so its result was dropped.")

    def _search_conversion(self, index: int) -> list[str]:
        if self._edited:
            self._report = self._repeated(self._edited, "candidates")
        start = self._report.conversions[index]
        self._search = search = Search(index, start, self._goal, self._attempt, self._can_edit)
        search.run()
        self._session.keep_search(search.record(self._record.created_at))
        fix, result = search.best()
        if result is start:
            return []
        edited = self._edited_with(fix)
        self._report, self._edited = self._repeated(edited, "output"), edited
        lines = phrases(fix, start, _MOST_NAMES)
        if not fix.everywhere and (others := others_changed(fix, start, result)):
            lines.append(f"these rules also change {listed(others, _MOST_NAMES)}")
        return [f"{capitalized(line)}." for line in lines]

    def _trial(self, edited: dict[str, str], callbacks: RunCallbacks, depth: Depth) -> Report:
        trial = self._trials.run(edited, callbacks, depth)
        if failure := trial.unrelated_failure:
            raise CannotFixError(failure.message, failure.location)
        return trial.report

    def _repeated(self, edited: dict[str, str], depth: Depth) -> Report:
        """A trial of an edit that has worked before."""
        trial = self._trial(edited, self._callbacks, depth)
        if reason := breakage(self._baseline, trial):
            location = trial.failure.location if trial.failure else None
            raise CannotFixError(f"The best edit did not hold in a second run: {reason}", location)
        return trial

    def _edited_with(self, fix: SetConfig) -> dict[str, str]:
        """The texts with the fixes of earlier conversions, and with this one."""
        settings = self._session.settings
        texts = self._original | {path: parsed(text) for path, text in self._edited.items()}
        view = DiagnosisView(Diagnosis(self._report, settings), texts.get)
        edits = edits_for(fix, self._report, EditBuilder(view.source, view.move), settings.candidates)
        return self._edited | {edit.path: edit.after for edit in edits}

    def _can_edit(self, fix: SetConfig) -> bool:
        try:
            return self._edited_with(fix) != self._edited
        except NotEditableError as error:
            self._obstacle = self._obstacle or error
            return False

    def _attempt(self, fix: SetConfig, depth: Depth) -> Conversion | None:
        def say(text: str) -> None:
            self._callbacks.progress(f"Trial {self._attempts}: {printable(text)}", None)

        self._attempts += 1
        say(", and ".join(phrases(fix, self._report.conversions[fix.conversion_index], most_names=2)))
        trial = self._trial(self._edited_with(fix), RunCallbacks(cancelled=self._callbacks.cancelled), depth)
        if reason := breakage(self._baseline, trial):
            self._failures[with_line(reason, trial.failure.location if trial.failure else None)] += 1
            say("failed")
            return None
        result = trial.conversions[fix.conversion_index]
        say(decibels(result.output.sqnr_db))
        return result

    def _comparison(self, before: Conversion, after: Conversion) -> str:
        old, new, parts = before.output, after.output, figures_changed(before, after)
        if (
            old.quantized_metric is not None
            and new.quantized_metric is not None
            and old.float_metric is not None
        ):
            before_after = f"{number(old.quantized_metric)} → {number(new.quantized_metric)}"
            parts.append(f"metric {before_after} (float: {number(old.float_metric)})")
        elif _agreement(old) is not None:
            parts.append(f"top-1 agreement {percent(_agreement(old))} → {percent(_agreement(new))}")
        if old.perplexity is not None and new.perplexity is not None and old.float_perplexity is not None:
            before_after = f"{number(old.perplexity)} → {number(new.perplexity)}"
            parts.append(f"perplexity {before_after} (float: {number(old.float_perplexity)})")
        return f"{before.name if len(self._baseline.conversions) > 1 else 'Measured'}: {', '.join(parts)}."


def _difference(path: str, before: Source, after: str) -> FileEdit:
    """Whole lines, so that an editor keeps its cursor and its folds."""
    new = Source(after)
    edits = []
    matcher = difflib.SequenceMatcher(None, before.lines, new.lines, autojunk=False)
    for tag, first, last, start, end in matcher.get_opcodes():
        if tag != "equal":
            text = after[new.offset(Position(start + 1, 0)) : new.offset(Position(end + 1, 0))]
            edits.append(TextEdit(Span(Position(first + 1, 0), Position(last + 1, 0)), text))
    edit = FileEdit(path, before.text, tuple(edits))
    whole = TextEdit(Span(Position(1, 0), before.position(len(before.text))), after)
    return edit if edit.after == after else FileEdit(path, before.text, (whole,))
