"""What `qdqlint fix` does, on the command line and in the editor."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from qdqlint.fixes import lowering_effects, verdict
from qdqlint.fixes.effects import reconfigured
from qdqlint.fixes.poor_figures import is_poor
from qdqlint.fixes.search import Search
from qdqlint.fixes.search_order import searches_for, steps_by_model
from qdqlint.fixes.titles import config_title, name_layers, phrases
from qdqlint.planner.goal import Goal
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.printable import printable
from qdqlint.report import Report
from qdqlint.report.output import POOR_KL
from qdqlint.report.weight_formats import unused_note
from qdqlint.rules.wording import capitalized, listed, size
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.edit_trials import CannotFixError, EditTrials
from qdqlint.session.fixing.results import FixResult, ModelResult
from qdqlint.session.permission import obstacle_to_protection
from qdqlint.session.search_record import SearchRecord, SearchStep
from qdqlint.session.session import Session
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.edits import FileEdit, edit_between, new_file
from qdqlint.source.text import Source
from qdqlint.source.unread import no_longer_read

__all__ = ["REST_NOT_RUN", "CannotFixError", "FixResult", "Fixer", "bring_up_to_date", "goal_of"]

REST_NOT_RUN = "Trials end once the model is measured, so the rest of the script was not run with this edit"
_MOST_NAMES = 12


def goal_of(
    settings: Settings,
    target_sqnr_db: float | None = None,
    target_metric: float | None = None,
    target_kl: float | None = None,
    max_size: SizeLimit | None = None,
    allows_float: bool = False,
    allows_repairs: bool = True,
) -> Goal:
    has_own, maximizes = bool(settings.metric), settings.metric_goal == "max"
    return Goal(
        target_sqnr_db, target_kl, target_metric, max_size, has_own, maximizes, allows_float, allows_repairs
    )


def bring_up_to_date(session: Session, callbacks: RunCallbacks, anew: bool = False) -> None:
    """Gives the session the results that a `Fixer` needs, and changes no file of the user's."""
    if obstacle := obstacle_to_protection(session.record, session.settings):
        raise CannotFixError(f"The script was not run, because {obstacle}.")
    session.prepare_to_fix(callbacks, anew)
    if (report := session.last_report) and report.failure:
        raise CannotFixError(report.failure.message, report.failure.location)


class Fixer:
    """Searches each conversion in turn, and joins the edits. It needs fresh results."""

    def __init__(self, session: Session, goal: Goal, callbacks: RunCallbacks) -> None:
        assert session.record
        self._session = session
        self._goal = goal
        self._callbacks = callbacks
        self._record = session.record
        self._baseline = session.record.report
        self._trials = EditTrials(session, callbacks, goal)
        self._searches: dict[int, list[Search]] = defaultdict(list)
        """By the index of each model's last conversion."""

    def search(self) -> FixResult:
        self._check_start()
        trials, conversions = self._trials, self._baseline.conversions
        for last, steps in steps_by_model(conversions).items():
            if not self._goal.unmeasured(conversions[last].output):
                for index, goal in searches_for(steps, conversions, self._goal):
                    self._search_conversion(index, goal, self._searches[last])
        self._check_texts()
        models = [self._result(each, last, trials.report) for last, each in self._searches.items()]
        reached = all(each.is_met for each in models)
        summary = [line for each in models for line in self._describe(each)]
        summary += [f"{reason} No plan was made for it." for reason in self._unmeasured()]
        summary += [f"The edit {move}." for move in lowering_effects.moves(self._baseline, trials.report)]
        if trials.repair_obstacle:
            summary.append(f"Repairs cannot be written for you: {trials.repair_obstacle}.")
        summary += self._still_poor(models)
        edits = [_edit_of(path, trials.original.get(path), text) for path, text in trials.edited.items()]
        summary = [printable(line) for line in (*summary, *_unread(edits), *trials.failures())]
        if trials.obstacle and not (reached and trials.edited):
            summary.append(printable(f"Some swaps cannot be written for you: {trials.obstacle}."))
            summary.append(trials.obstacle.snippet)
        return FixResult(reached, edits, summary, models, list(map(self._effect, models)))

    def verify_to_end(self) -> None:
        """Runs the whole script with the edit that `search` found."""
        self._callbacks.progress("Running the edited script to its end", None)
        self._trials.run_to_end()
        self._check_texts()

    def best_so_far(self) -> list[str]:
        """For a search that was interrupted."""
        improved = (x for x in self._searches.values() if any(each.has_an_edit for each in x))
        models = (self._result(each, each[-1].index, each[-1].best().report) for each in improved)
        return [printable(line) for each in models for line in self._describe(each)]

    def _result(self, searches: Sequence[Search], index: int, edited: Report) -> ModelResult:
        search = next(each for each in reversed(searches) if each.index == index)
        before = replace(search.outcomes[0], report=self._baseline)
        return ModelResult(search, before, replace(search.best(), report=edited), searches)

    def _still_poor(self, models: Iterable[ModelResult]) -> Iterator[str]:
        """Without a target, the best model of its size would otherwise pass for a good one."""
        threshold_db = self._session.settings.sqnr_threshold_db
        for model in () if self._goal.has_target else models:
            start, result = model.before.conversion, model.after.conversion
            if not is_poor(result, threshold_db):
                continue
            if noise := start.noise_that_bounds(result.output):
                yield f"{start.name} is still poor, as far as {noise.dtype} can show."
            else:
                flag = verdict.target_flag(result.output.loss, POOR_KL, threshold_db)
                yield (
                    f"{start.name} is still poor. `qdqlint check` says why, "
                    f"and `qdqlint fix {flag}` looks for a larger model that is not."
                )

    def _check_start(self) -> None:
        for each in self._baseline.conversions:
            if each.calibration and each.calibration.fault:
                raise CannotFixError(
                    f"{each.name} is badly calibrated, which no swap can mend; see `qdqlint check`."
                )
        unmeasured = list(self._unmeasured())
        binds_every_model = self._goal.has_target or self._goal.max_size
        if unmeasured and (binds_every_model or len(unmeasured) == len(self._baseline.conversions)):
            raise CannotFixError(unmeasured[0])

    def _unmeasured(self) -> Iterator[str]:
        for each in self._baseline.conversions:
            if missing := self._goal.unmeasured(each.output):
                yield " ".join([f"{each.name} has no {missing}.", *each.notes])

    def _check_texts(self) -> None:
        """Trials read from the disk whatever they do not edit."""
        for path, then in self._trials.original.items():
            if not ((now := on_disk(path)) and anchors(then, now).same_meaning):
                raise CannotFixError(f"{path} changed during the search, so its result was dropped.")
        if changed := self._record.changed_input(self._session.ignored):
            raise CannotFixError(f"{changed} changed during the search, so its result was dropped.")

    def _search_conversion(self, index: int, goal: Goal, searches: list[Search]) -> None:
        """Joins `searches` before it runs, so that an interruption finds its results."""
        trials = self._trials
        start = trials.report.conversions[index]
        if self._goal.has_target and self._goal.is_met(start, [start]):
            goal = self._goal
        else:
            trials.measure_candidates()
        self._callbacks.progress("Planning", None)
        goal = replace(goal, unedited=self._baseline.conversions[index])
        searches.append(search := Search(trials.report, index, goal, trials))
        try:
            search.run()
        finally:
            if len(search.outcomes) > 1:
                self._session.keep_search(_record_of(search, self._record.created_at))
        if search.has_an_edit:
            trials.accept(search.best().fix, search.best().report)

    def _effect(self, model: ModelResult) -> str:
        before, after = model.before.conversion, model.after.conversion
        heading = before.name if len(steps_by_model(self._baseline.conversions)) > 1 else "Measured"
        return f"{heading}: {verdict.comparison(before, after)}."

    def _describe(self, model: ModelResult) -> Iterator[str]:
        search, best = model.search, model.after
        first = next(each for each in model.searches if each.index == search.index)
        if names := reconfigured(model.before.conversion, first.start):
            yield f"The edit for an earlier model changes {name_layers(names, search.start, _MOST_NAMES)}."
        for each in model.searches:
            step = self._baseline.conversions[each.index].name
            for line in phrases(each.best().fix, each.start, _MOST_NAMES):
                yield f"In {step}, {line}." if len(model.searches) > 1 else f"{capitalized(line)}."
            yield from verdict.unnamed_changes(each.best(), each.start)
        if names := model.changed_later:
            yield f"The edit for a later model then changes {name_layers(names, search.start, _MOST_NAMES)}."
        yield self._effect(model)
        yield from verdict.details(best, self._goal, search.outcomes.runs, model.before.conversion)
        yield from dict.fromkeys(line for each in model.searches for line in _remarks(each))
        if unused := unused_note(self._session.settings.weight_formats, search.start.layers):
            yield unused
        yield from verdict.delegation(self._baseline, best.report, best.fix.conversion_index)
        most_bytes = search.outcomes.most_bytes
        if best.conversion.weight_bytes > most_bytes and (curve := search.plans.planner.curve()):
            yield f"The limit is {size(most_bytes)}, and the smallest plan has {size(curve[0].bytes)}."
        if not (model.is_met or model.every_plan_failed or self._goal.allows_float or self._goal.max_size):
            yield "A plan that returns over nine tenths of the weights to float needs `--allow-float`."


def _remarks(search: Search) -> Iterator[str]:
    yield from verdict.doubts(search.outcomes)
    if (within_reach_db := search.slower_plans_reach_db()) is not None:
        yield verdict.slower_plans(within_reach_db, search.outcomes.loss)
    yield from verdict.repairs(search.best(), search.outcomes, search.goal)


def _record_of(search: Search, results_at: float) -> SearchRecord:
    best, steps = search.best(), []
    for each in search.outcomes:
        output = each.conversion.output
        figures = each.conversion.weight_bytes, output.sqnr_db, search.outcomes.is_met(each), each is best
        steps.append(SearchStep(config_title(each.fix, search.start), *figures, output.kl_divergence))
    return SearchRecord(
        search.index,
        search.start.model,
        tuple(dict.fromkeys(steps)),
        search.goal.sqnr_db,
        results_at,
        search.goal.kl,
    )


def _unread(edits: Iterable[FileEdit]) -> Iterator[str]:
    """A flag that chose the old config would otherwise stop working without a word."""
    for edit in (each for each in edits if each.source.is_python):
        if names := [f"`{name}`" for name in no_longer_read(edit.source, Source(edit.after))]:
            yield f"With the edit, {os.path.basename(edit.path)} no longer uses {listed(names, _MOST_NAMES)}."


def _edit_of(path: str, before: Source | None, after: str) -> FileEdit:
    return edit_between(path, before.text, after) if before else new_file(path, after)
