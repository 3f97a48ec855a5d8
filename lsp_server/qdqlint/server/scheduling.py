"""Decides which tasks to queue: a run on request, a run on save, and the trials of fixes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Task, Urgency
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.workers import RunCallbacks

_EAGER_FINDINGS = 3
"""The fixes of the others are measured when the editor asks for them."""


def after_save(server: Server, script: Script) -> None:
    session = script.session
    if not session.record or not (session.staleness() or session.failed):
        return
    if obstacle := session.obstacle_to_rerun():
        if session.settings.run_on_save != "never" and obstacle != script.told_obstacle:
            server.inform(f"{script.name} is not run on save, because {obstacle}.")
        script.told_obstacle = obstacle
        return

    def refresh(callbacks: RunCallbacks) -> None:
        # A run that the user asked for may have come in between.
        if (session.staleness() or session.failed) and not session.obstacle_to_rerun():
            session.refresh(callbacks)

    run(server, script, Urgency.SAVED, refresh)


def publish_results(server: Server, script: Script) -> None:
    """Has the editor shown the session's new results, whichever thread they come from."""
    loop = asyncio.get_running_loop()

    def publish() -> None:
        script.check_outside_code()
        loop.call_soon_threadsafe(server.show_new_results)

    script.session.on_results = publish


def run(server: Server, script: Script, urgency: Urgency, work: Callable[[RunCallbacks], None]) -> None:
    """Queues a run, and after it the trials of each model's best fix and of the worst findings' fixes."""

    def then() -> None:
        script.has_run = True
        server.show_new_results()
        if planning := script.planning:
            asyncio.wrap_future(planning).add_done_callback(lambda _: _measure_best(server, script))
        else:
            _measure_best(server, script)

    publish_results(server, script)
    server.tasks.submit(Task(script.path, f"Analyzing {script.name}", urgency, work, then))


def _measure_best(server: Server, script: Script) -> None:
    worst = [each for each in script.view.diagnostics if each.shows_fixes][:_EAGER_FINDINGS]
    offers = [offer for each in worst for offer in script.offers.for_diagnostic(each)]
    measure(server, script, [*script.offers.for_models(), *offers], Urgency.FIX)


def measure(server: Server, script: Script, offers: Sequence[Offer], urgency: Urgency) -> list[Task]:
    """Not those with repairs, whose slow trials the user has to ask for."""
    if not script.can_measure_fixes or server.tasks.run_in_progress(script.path):
        return []
    known, record = script.offers, script.session.record

    def trial(offer: Offer, callbacks: RunCallbacks) -> None:
        # While it waited, another run may have ended, or the settings may have changed.
        now = script.session.record
        if now and record and now.report is record.report and not script.session.obstacle_to_rerun():
            known.measure([offer], callbacks)

    def task(offer: Offer) -> Task:
        title = f"Measuring: {offer.action}"
        return Task(script.path, title, urgency, partial(trial, offer), partial(go_on, offer), offer.fix)

    def go_on(offer: Offer) -> None:
        """A model's fix that has fallen through gives way to the next."""
        if offer.action in planned:
            measure(
                server, script, [x for x in script.offers.for_models() if x.action not in planned], urgency
            )

    planned = {each.action for each in known.for_models()} if any(x.is_pending for x in offers) else set()
    return [
        server.tasks.submit(task(offer)) for offer in offers if offer.is_pending and not offer.has_repairs
    ]
