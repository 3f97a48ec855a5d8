"""The trials of one search: writes each fix, runs the edit, and counts what went wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.controls import breakage
from qdqlint.fixes.effects import judged_change, side_effect
from qdqlint.fixes.titles import config_phrase
from qdqlint.fixes.writing import edits_for
from qdqlint.planner.goal import Goal
from qdqlint.printable import printable
from qdqlint.report import Location, Report
from qdqlint.report.messages import Depth
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import counted, with_line
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.session.workers.time_left import Countdown
from qdqlint.source.yaml_source import source_of

_MOST_REASONS = 5


class CannotFixError(Exception):
    """The search cannot start or go on, or its result does not hold. Its text says why, and where."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(f"{location.path}:{location.line}: {message}" if location else message)
        self.location = location


class EditTrials:
    """Lays each fix over the accepted ones. `report` and `edited` are of the script with those."""

    def __init__(self, session: Session, callbacks: RunCallbacks, goal: Goal) -> None:
        assert session.record
        self._goal = goal
        self._session = session
        self._callbacks = callbacks
        self._runner = TrialRunner(session)
        self._baseline = self.report = session.record.report
        self.original = {path: source for path in self.report.sources if (source := on_disk(path))}
        self.edited: dict[str, str] = {}
        self.obstacle: NotEditableError | None = None
        """Why the first fix that could not be written could not."""
        self.repair_obstacle: NotEditableError | None = None
        """The same for a fix with repairs."""
        self._has_candidates = True
        self._count = 0
        self._expected_s = session.record.milestone.elapsed_s if session.record.milestone else 0.0
        """How long the next trial should take: as long as the last one, or at first as the script."""
        self._failures: Counter[str] = Counter()

    def texts_with(self, fix: SetConfig) -> dict[str, str]:
        settings = self._session.settings
        texts = self.original | {path: source_of(path, text) for path, text in self.edited.items()}
        view = DiagnosisView(Diagnosis(self.report, settings), lambda x: texts.get(x) or on_disk(x))
        builder, module = EditBuilder(view.source, view.move), self._session.target.module
        edits = edits_for(fix, self.report, builder, settings.candidates, settings.inputs, module)
        # The script may not have loaded a file that it is to share with others.
        self.original |= {x.path: x.source for x in edits if not (x.is_new or x.path in texts)}
        return self.edited | {edit.path: edit.after for edit in edits}

    def accept(self, fix: SetConfig, report: Report) -> None:
        self.edited, self.report = self.texts_with(fix), report
        self._has_candidates = False

    def measure_candidates(self) -> None:
        """The trial of an accepted fix has none, and its lines are those of the text before it."""
        if self._has_candidates:
            return
        self.report, self._has_candidates = self._trial(self.edited, self._callbacks, "candidates"), True
        if reason := breakage(self._baseline, self.report):
            location = self.report.failure.location if self.report.failure else None
            raise CannotFixError(f"The best edit did not hold in a second run: {reason}", location)

    def can_write(self, fix: SetConfig) -> bool:
        try:
            return self.texts_with(fix) != self.edited
        except NotEditableError as error:
            if fix.repairs:
                self.repair_obstacle = self.repair_obstacle or error
            else:
                self.obstacle = self.obstacle or error
            return False

    def run(self, fix: SetConfig, depth: Depth) -> Report | None:
        self._count += 1
        before = self.report.conversions[fix.conversion_index]
        title = f"Trial {self._count}: {printable(config_phrase(fix, before))}"
        edited = self.texts_with(fix)
        is_known = depth == "output" and self._runner.recall(edited) is not None
        repairs_s = (before.repairs.estimated_s or 0.0) * bool(fix.repairs)
        if repairs_s and not is_known:
            self._say(f"the repairs will take about {repairs_s:.0f} s; `--no-repairs` leaves them out")
        countdown = Countdown(
            self._callbacks.progress, title, 0.0 if is_known else self._expected_s + repairs_s
        )
        trial = self._trial(
            edited, RunCallbacks(countdown.report, cancelled=self._callbacks.cancelled), depth
        )
        if depth == "output" and not (is_known or trial.failure or fix.repairs):
            self._expected_s = countdown.elapsed_s
        if reason := breakage(self._baseline, trial):
            self._failures[with_line(reason, trial.failure.location if trial.failure else None)] += 1
            self._say("failed")
            return None
        self._say(judged_change(before, trial.conversions[fix.conversion_index]))
        if harm := next(self._side_effects(fix, trial), None):
            self.void(harm)
            return None
        return trial

    def _side_effects(self, fix: SetConfig, trial: Report) -> Iterator[str]:
        for index, unedited in enumerate(self._baseline.conversions):
            pair = self.report.conversions[index], trial.conversions[index]
            if index != fix.conversion_index and (
                harm := side_effect(*pair, self._goal.most_bytes(unedited))
            ):
                yield f"the edit also changes {unedited.name}, which {harm}; give each model its own config"

    def void(self, reason: str) -> None:
        self._failures[reason] += 1
        self._say(f"void, since {reason}")

    def run_to_end(self) -> None:
        trial = self._runner.run(self.edited, self._callbacks, to_end=True)
        if failure := trial.unrelated_failure or trial.report.failure:
            message = f"The edited script does not run to its end. {failure.message}"
            raise CannotFixError(message, failure.location)

    def failures(self) -> list[str]:
        if not self._failures:
            return []
        reasons = self._failures.most_common(_MOST_REASONS)
        lines = [f"  {reason} ({counted(count, 'trial')})" for reason, count in reasons]
        if others := len(self._failures) - len(reasons):
            lines.append(f"  and {counted(others, 'other reason')}")
        return [f"{self._failures.total()} of {counted(self._count, 'trial')} failed:", *lines]

    def _say(self, text: str) -> None:
        self._callbacks.progress(f"Trial {self._count}: {printable(text)}", None)

    def _trial(self, edited: dict[str, str], callbacks: RunCallbacks, depth: Depth) -> Report:
        trial = self._runner.run(edited, callbacks, depth)
        if failure := trial.unrelated_failure:
            raise CannotFixError(failure.message, failure.location)
        return trial.report
