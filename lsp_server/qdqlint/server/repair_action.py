"""The fix with repairs. Its trial is slow, so it runs only once the user has chosen the fix."""

from __future__ import annotations

from lsprotocol import types

from qdqlint.printable import printable
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Task, Urgency
from qdqlint.server.workspace_edits import are_current, obstacle_to_applying, workspace_edit
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.workers import RunCallbacks

REPAIR = "qdqlint.repair"


def command_for(server: Server, script: Script, offer: Offer) -> types.Command:
    arguments = [server.documents.uri(script.path), offer.fix.conversion_index]
    return types.Command("Measure and apply", REPAIR, arguments=arguments)


def measure_and_apply(server: Server, script: Script, index: int) -> None:
    """The task is a trial, so a save cancels it."""
    known, record = script.offers, script.session.record
    if not (offer := known.with_repairs(index)) or not offer.edits:
        server.inform(f"{script.name} has no fix with repairs that can be written.")
        return
    if obstacle := obstacle_to_applying(server, offer.edits):
        server.warn(obstacle)
        return
    if not script.can_measure_fixes or server.tasks.run_in_progress(script.path):
        server.warn(f"The repairs cannot be measured until {script.name} has fresh results and may be run.")
        return

    def trial(callbacks: RunCallbacks) -> None:
        now = script.session.record
        if now and record and now.report is record.report and not script.session.obstacle_to_rerun():
            known.measure([offer], callbacks)

    def conclude() -> None:
        _apply(server, script.offers.with_effect(offer))

    server.tasks.submit(Task(script.path, f"Measuring: {offer.title}", Urgency.AWAITED_FIX, trial, conclude))


def _apply(server: Server, offer: Offer) -> None:
    if offer.is_pending or not are_current(server, offer.edits):
        server.warn("Your text changed while the repairs were measured, so nothing was changed.")
    elif reason := offer.measured.objection if offer.measured else offer.not_measured:
        server.warn(printable(f"The fix with repairs was not applied: {reason.removesuffix('.')}."))
    else:
        edit = workspace_edit(server, offer.edits)
        server.workspace_apply_edit(types.ApplyWorkspaceEditParams(edit, "qdqlint repairs"))
        server.inform(printable(f"{offer.title}. Save the changed files together."))
