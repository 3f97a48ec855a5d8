"""Runs tasks one at a time on a thread, so that the server keeps answering."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from pygls.exceptions import PyglsError
from pygls.lsp.server import LanguageServer

from qdqlint.printable import printable
from qdqlint.rules.fix_types import Fix
from qdqlint.server.progress import OutputLog, ProgressBar
from qdqlint.session.workers import CancelledError, RunCallbacks

log = logging.getLogger(__name__)


class Urgency(IntEnum):
    """Who waits for a task. Lower values run first."""

    ASKED = 0
    SAVED = 1
    CHOSEN_FIX = 2
    AWAITED_FIX = 3
    FIX = 4


@dataclass(eq=False)
class Task:
    """A run, a search or a trial that the server has to carry out for one script."""

    script: str
    title: str
    urgency: Urgency
    work: Callable[[RunCallbacks], None]
    """Runs on a thread."""
    then: Callable[[], None] = lambda: None
    """Runs on the event loop, unless the task was cancelled."""
    fix: Fix | None = None
    """What a trial measures."""
    is_a_search: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_a_trial(self) -> bool:
        return self.urgency >= Urgency.CHOSEN_FIX

    @property
    def kind(self) -> Literal["run", "fix", "trial"]:
        """After a `fix`, the user expects an edit."""
        if self.is_a_search or self.urgency == Urgency.CHOSEN_FIX:
            return "fix"
        return "trial" if self.is_a_trial else "run"


class TaskQueue:
    """Runs the most urgent task first, and cancels those that a new one makes pointless."""

    def __init__(self, server: LanguageServer, changed: Callable[[], None]) -> None:
        self._server = server
        self._changed = changed
        self._queue: list[Task] = []
        self._running: Task | None = None
        self._driver: asyncio.Task[None] | None = None

    def submit(self, task: Task) -> Task:
        """Returns the task that will do the work, which for a trial may be one that is under way."""
        own = [each for each in self._live() if each.script == task.script]
        if task.kind != "trial":
            self._make_way_for(task)
        if not task.is_a_trial:
            # A run replaces the script's trials and earlier runs, but a save never ends what was asked for.
            for each in own:
                if each.urgency >= task.urgency:
                    self._cancel(each)
        elif same := next((each for each in own if each.fix == task.fix), None):
            same.urgency = min(same.urgency, task.urgency)
            self._changed()
            return same
        self._queue.append(task)
        if not self._driver or self._driver.done():
            self._driver = asyncio.ensure_future(self._drive())
        return task

    def run_in_progress(self, script: str) -> Task | None:
        return next((task for task in self._live() if task.script == script and not task.is_a_trial), None)

    def running(self, script: str) -> Task | None:
        return self._running if self._running and self._running.script == script else None

    def cancel_all(self) -> None:
        for task in self._live():
            self._cancel(task)

    def _make_way_for(self, awaited: Task) -> None:
        """The trial of a fix that nobody chose may take minutes more."""
        running = self._running
        if (
            running
            and running.kind == "trial"
            and (running.script, running.fix) != (awaited.script, awaited.fix)
        ):
            self._cancel(running)

    def _live(self) -> list[Task]:
        return [task for task in (self._running, *self._queue) if task and not task.cancelled.is_set()]

    def _cancel(self, task: Task) -> None:
        task.cancelled.set()
        if task in self._queue:
            self._queue.remove(task)
            task.over.set()

    async def _drive(self) -> None:
        while self._queue:
            task = self._running = min(self._queue, key=lambda each: each.urgency)
            self._queue.remove(task)
            self._changed()
            try:
                await self._perform(task)
            except Exception as error:
                log.exception("%s failed", task.title)
                self._server.report_server_error(error, PyglsError)
            finally:
                self._running = None
                task.over.set()
        self._changed()  # Also for a task that was cancelled before its turn.

    async def _perform(self, task: Task) -> None:
        def cancel() -> None:
            for each in self._live():
                if each is task or (each.is_a_trial and each.script == task.script):
                    self._cancel(each)

        loop = asyncio.get_running_loop()
        bar, output = ProgressBar(self._server, cancel), OutputLog(self._server, loop)

        def report(message: str, fraction: float | None) -> None:
            loop.call_soon_threadsafe(bar.report, message, fraction)

        callbacks = RunCallbacks(report, cancelled=task.cancelled)
        if not task.is_a_trial:
            callbacks.output = output.write
            output.write(f"── {task.title} ──\n")
        await bar.begin(printable(task.title))
        try:
            with contextlib.suppress(CancelledError):
                await asyncio.to_thread(task.work, callbacks)
            output.flush(everything=True)
            self._running = None
            if not task.cancelled.is_set():
                task.then()
        except asyncio.CancelledError:
            task.cancelled.set()  # The server is ending, and would wait for the thread.
            raise
        finally:
            bar.end("Cancelled" if task.cancelled.is_set() else None)
            self._server.work_done_progress.tokens.clear()  # pygls 2 keeps them, and with them the task.
