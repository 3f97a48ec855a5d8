"""The commands that apply a fix which the user has chosen, once its trial has borne it out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.server.commands.arguments import conversion_index, script_that_ran
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Task, Urgency
from qdqlint.server.workspace_edits import (
    NotAppliedError,
    apply_edits,
    obstacle_to_requesting,
    with_saving_advice,
)
from qdqlint.session.fixing.choices import objection_to
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.session import UNSEEN_CHANGES
from qdqlint.session.workers import RunCallbacks


async def apply_plan(ls: Server, *arguments: Any) -> dict[str, Any] | None:
    """`[script_uri, conversion_index, plan]`. Returns `{applied, message, uris}` once it is over."""
    if not (script := await script_that_ran(ls, arguments)):
        return None
    if len(arguments) != 3 or not isinstance(arguments[2], str):
        raise JsonRpcInvalidParams("After the script must come a conversion's index, and one of its plans.")
    if not script.has_offered(arguments[2]):
        await script.prepare_choices()
    index = conversion_index(script, arguments[1])
    script.check_outside_code()
    ls.show_results()
    if obstacle := _obstacle_to_choosing(ls, script):
        raise JsonRpcInvalidParams(obstacle)
    if not (offer := script.offer_for(index, arguments[2])):
        raise JsonRpcInvalidParams(
            f"This fix is not among those for the last results of {script.name}. Choose again from those."
        )
    return await _measure_and_apply(ls, script, index, offer)


async def repair(ls: Server, *arguments: Any) -> None:
    """`[script_uri, conversion_index?]`. It returns at once, and `$/progress` follows the trial."""
    if not (script := await script_that_ran(ls, arguments)):
        return
    index = conversion_index(script, (*arguments[1:], 0)[0])
    if not (offer := script.offers.with_repairs(index)) or not offer.edits:
        ls.inform(f"{script.name} has no fix with repairs that can be written.")
    elif not script.can_measure_fixes or ls.tasks.run_in_progress(script.path):
        ls.warn(f"The repairs cannot be measured until {script.name} has fresh results and may be run.")
    else:
        ls.start(_measure_and_apply(ls, script, index, offer))


def _obstacle_to_choosing(server: Server, script: Script) -> str | None:
    if server.tasks.run_in_progress(script.path):
        return f"{script.name} is running. Choose a fix once its new results are there."
    if script.staleness not in (None, UNSEEN_CHANGES):  # A trial would see those.
        return f"The results of {script.name} are stale: {script.staleness}. Analyze it, and choose again."
    return None


async def _measure_and_apply(server: Server, script: Script, index: int, offer: Offer) -> dict[str, Any]:
    try:
        with _one_at_a_time(script):
            if obstacle := obstacle_to_requesting(server, offer.edits):
                raise NotAppliedError(obstacle)
            offer = await _measured(server, script, offer) if offer.is_pending else offer
            if reason := objection_to(offer, script.view.report.conversions[index]) or offer.not_measured:
                raise NotAppliedError(f"The fix was not applied: {reason.removesuffix('.')}.")
            await apply_edits(server, offer.edits, f"qdqlint: {offer.action}")
    except NotAppliedError as error:
        server.warn(message := str(error))
        return {"applied": False, "message": message, "uris": []}
    effect = f"Measured: {offer.measured.text}. " if offer.measured and offer.measured.text else ""
    server.inform(message := with_saving_advice(f"{effect}Applied: {offer.action}.", server, offer.edits))
    return {"applied": True, "message": message, "uris": [server.documents.uri(x.path) for x in offer.edits]}


@contextmanager
def _one_at_a_time(script: Script) -> Iterator[None]:
    """A double click would make the edit twice in a file that is not open, and so has no version."""
    if script.is_applying:
        raise NotAppliedError(f"Another fix of {script.name} is being applied.")
    script.is_applying = True
    try:
        yield
    finally:
        script.is_applying = False


async def _measured(server: Server, script: Script, offer: Offer) -> Offer:
    """The choice is the user's request to run, so `run-on-save` has no say. A save cancels the trial."""
    offers, report = script.offers, script.view.report

    def has_same_results() -> bool:
        return script.session.record is not None and script.session.record.report is report

    def trial(callbacks: RunCallbacks) -> None:
        if has_same_results():
            offers.measure([offer], callbacks)

    title = f"Measuring: {offer.action}"
    task = server.tasks.submit(Task(script.path, title, Urgency.CHOSEN_FIX, trial, fix=offer.fix))
    await task.over.wait()
    if task.cancelled.is_set():
        raise NotAppliedError("The fix's trial was cancelled, so nothing was changed.")
    if not (has_same_results() and script.offers.is_current):
        raise NotAppliedError("Your code changed while the fix was measured, so it was not applied.")
    if (offer := script.offers.with_effect(offer)).is_pending:
        raise NotAppliedError("The fix could not be measured, so nothing was changed.")
    return offer
