"""The scripts that the server has results for, or was asked to run."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from qdqlint import settings as configuration
from qdqlint.fixes.estimates import EstimatedEffect
from qdqlint.report import Report
from qdqlint.server.documents import Documents
from qdqlint.session.cache import Cache
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.outline import outlines_of
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.choices import Choice, choices_for, id_of
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import OfferCache, Offers
from qdqlint.session.fixing.planning import plan_curves, plan_fixes
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import Workers
from qdqlint.settings import Settings, SettingsError

_BANS = (("run_on_save", "never"), ("allow_writes", False))
_FEW_LAYERS = 20
"""The fixes for a model of so many are planned within a request."""
_PAUSE_S = 0.001
_PLANNER = ThreadPoolExecutor(1, "planner")


class Script:
    """A script's session, with its results as they apply to the text in the editor."""

    def __init__(self, session: Session, documents: Documents, cache: Cache) -> None:
        self.session = session
        self.path = session.target.script
        self.name = os.path.basename(self.path)
        """With its folder, unless that is the workspace's and no other script has the same name."""
        self._cache = cache
        self._documents = documents
        self._diagnosis: Diagnosis | None = None
        self._offer_cache = OfferCache()
        self._change_outside_code: str | None = None
        self._offered: dict[str, EstimatedEffect] = {}
        self.run_is_due = False
        """Whether the last error is hidden, since a change that no run has tried may have mended it."""
        self.is_applying = False
        """Whether a fix that the user chose is being measured or applied."""
        self.has_run = False
        """Whether it has run since the server started."""
        self.told_obstacle: str | None = None
        """What the user was last told of why a save does not run this script."""
        self.check_outside_code()

    def check_outside_code(self) -> None:
        self._change_outside_code = self.session.change_outside_code()
        self.run_is_due = self.session.may_be_mended()

    def forget_view(self) -> None:
        for name in ("view", "failure_view", "offers", "staleness"):
            self.__dict__.pop(name, None)

    @cached_property
    def view(self) -> DiagnosisView:
        """Of the last results."""
        record, settings = self.session.record, self.session.settings
        report = record.report if record else Report(self.path)
        diagnosis = self._diagnosis
        if not (diagnosis and diagnosis.report is report and diagnosis.settings == settings):
            outlines = outlines_of(report, self._cache.folder / "outlines")
            diagnosis = self._diagnosis = Diagnosis(report, settings, outlines)
            self._renew_offers(diagnosis)
            for outline in outlines:
                outline.write()
            # An editor may restore an outline by itself. `write` has told of a cache that cannot be written.
            with contextlib.suppress(OSError):
                self._cache.note_uses(self.session.target, diagnosis.outlines)
        return DiagnosisView(diagnosis, self._documents.source)

    def _renew_offers(self, diagnosis: Diagnosis) -> None:
        if outdated := self._offer_cache.plans:
            outdated.cancel()
        self._offered.clear()
        is_large = sum(len(each.layers) for each in diagnosis.report.conversions) > _FEW_LAYERS
        self._offer_cache = OfferCache(plans=_PLANNER.submit(plan_fixes, diagnosis) if is_large else None)

    @property
    def planning(self) -> Future[Any] | None:
        """The planning for the last results, while it is under way."""
        plans = self.offers.plans
        return plans if plans and not plans.done() else None

    async def prepare_choices(self) -> None:
        """Plans on a thread and writes one edit at a time, so that `choices` does not hold up the server."""
        diagnosis = self.view.diagnosis
        # The planner takes its work in order, so the model's own fixes are planned by then too.
        curves = await asyncio.wrap_future(_PLANNER.submit(plan_curves, diagnosis))
        for estimate in chain.from_iterable(curves.values()):
            if self.view.diagnosis is not diagnosis or not self.offers.is_current:
                return
            self.offers.for_estimate(estimate)
            await asyncio.sleep(_PAUSE_S)

    def choices(self, index: int) -> list[Choice]:
        return choices_for(self.session, self.view, self.offers, index)

    def plan_id(self, offer: Offer) -> str:
        """For `offer_for`, which without this call would know only the choices."""
        assert self.session.record
        assert offer.expected
        self._offered[name := id_of(offer, self.session.record)] = offer.expected
        return name

    def has_offered(self, plan_id: str) -> bool:
        return plan_id in self._offered

    def offer_for(self, index: int, plan_id: str) -> Offer | None:
        if (estimate := self._offered.get(plan_id)) and estimate.fix.conversion_index == index:
            return self.offers.for_estimate(estimate)
        return next((each.offer for each in self.choices(index) if each.id == plan_id), None)

    @property
    def _failed(self) -> Report | None:
        record = self.session.record
        is_latest = record is not None and not record.report.failure
        return self.session.failed or (record.unreached_failure if record and is_latest else None)

    @cached_property
    def failure_view(self) -> DiagnosisView | None:
        """Of an error that is not the last results' own: a later run's, or one that they did not reach."""
        if self.run_is_due or not (failed := self._failed):
            return None
        return DiagnosisView(Diagnosis(failed, self.session.settings), self._documents.source)

    @cached_property
    def offers(self) -> Offers:
        view = self.view  # It may replace the cache.
        return Offers(self.session, view, self._offer_cache)

    @cached_property
    def staleness(self) -> str | None:
        record = self.session.record
        if not record:
            return None
        failed = "the last run failed" if self.session.failed and not self.run_is_due else None
        return record.changed_text(self.view.source) or self._change_outside_code or failed

    @property
    def can_measure_fixes(self) -> bool:
        return self.offers.is_current and not self.staleness and not self.session.obstacle_to_rerun()

    @property
    def files(self) -> list[str]:
        """Those that stand for it: its code, its recipes and its outlines."""
        failed = self._failed.sources if self._failed else ()
        return sorted({self.path, *self.view.report.sources, *failed, *self.view.diagnosis.outlines})

    def uses(self, path: str) -> bool:
        record, failed = self.session.record, self._failed
        in_record = record is not None and (path in record.report.sources or path in record.metadata.files)
        in_failure = failed is not None and path in failed.sources
        return path == self.path or in_record or in_failure or path in self.view.diagnosis.outlines


class Scripts:
    """All the scripts that the server knows, and the settings that each gets."""

    def __init__(self, documents: Documents, warn: Callable[[str], None]) -> None:
        self.workers = Workers()
        self.editor_settings: Mapping[str, Any] = {}
        self.folders: list[str] = []
        self.chosen_profiles: dict[str, str] = {}
        self._documents = documents
        self._warn = warn
        self._warned: set[str] = set()
        self._cache = Cache()
        self._scripts: dict[str, Script] = {}

    def all(self) -> list[Script]:
        return list(self._scripts.values())

    def using(self, path: str | None) -> list[Script]:
        return [script for script in self._scripts.values() if path and script.uses(path)]

    def get(self, path: str) -> Script:
        if path not in self._scripts:
            session = Session(Target(path), self._settings(path) or Settings(), self.workers, self._cache)
            self._scripts[path] = Script(session, self._documents, self._cache)
            self._rename()
        return self._scripts[path]

    def find(self, path: str) -> Script | None:
        return self._scripts.get(path)

    def name_of(self, path: str) -> str:
        return distinct_names({path, *self._scripts}, self.folders)[path]

    def _rename(self) -> None:
        for path, name in distinct_names(self._scripts, self.folders).items():
            self._scripts[path].name = name

    def folder_of(self, path: str) -> str | None:
        """The innermost workspace folder that has it."""
        return max((each for each in self.folders if Path(path).is_relative_to(each)), key=len, default=None)

    def recall(self, path: str) -> None:
        """Loads the cached results that concern a file. Nothing runs."""
        for script in filter(os.path.isfile, self._cache.scripts_using(path)):
            self.get(script)

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        self._scripts = {path: script for path, script in self._scripts.items() if not unwanted(path)}
        self._rename()

    def reload_settings(self) -> None:
        """Settings with a mistake in them leave the last good ones in force."""
        self._warned.clear()
        for path, script in list(self._scripts.items()):
            settings = self._settings(path) or script.session.settings
            if settings.args != script.session.settings.args:
                del self._scripts[path]
                self.get(path)
            else:
                script.session.settings = settings
                script.check_outside_code()

    def load_settings(self, path: str) -> Settings:
        base = Path(self.folder_of(path) or os.path.dirname(path))
        chosen = {"profile": self.chosen_profiles[path]} if path in self.chosen_profiles else {}
        table = {**self.editor_settings, **chosen}
        settings = configuration.load(Path(path)).overridden(table, "the editor's settings", base)
        profiled = settings.for_script(path)
        if profiled.profile in (table.get("profiles") or ()):
            return profiled
        # A profile that comes with the project must not undo what the user has forbidden.
        bans = {key: value for key, value in table.items() if (key.replace("-", "_"), value) in _BANS}
        return profiled.overridden(bans, "the editor's settings", base)

    def _settings(self, path: str) -> Settings | None:
        try:
            return self.load_settings(path)
        except SettingsError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                self._warn(str(error))
            return None


def distinct_names(paths: Collection[str], workspace_folders: Collection[str]) -> dict[str, str]:
    """Each file's name, with as many of its folders as tell it from the others."""
    parts = {path: Path(path).parts for path in paths}

    def name(path: str) -> str:
        # A namesake in another folder may not be known yet.
        own, length = parts[path], 1 if os.path.dirname(path) in workspace_folders else 2
        while any(each != own and each[-length:] == own[-length:] for each in parts.values()):
            length += 1
        return Path(*own[-length:]).as_posix()

    return {path: name(path) for path in paths}
