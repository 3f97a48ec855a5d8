"""`textDocument/codeAction`: the offers for a line's findings and models, or else for its worst layer."""

from __future__ import annotations

import asyncio
import contextlib

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams

from qdqlint.printable import printable
from qdqlint.report.serialization import MalformedError, from_plain, to_plain
from qdqlint.server import commands, scheduling
from qdqlint.server.diagnostics import to_lsp
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Urgency
from qdqlint.server.uris import path_of
from qdqlint.server.workspace_edits import (
    DeferredEdit,
    are_current,
    obstacle_to_applying,
    obstacle_to_requesting,
    takes_versions,
    workspace_edit,
)
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.fixing.offer import Offer

OPTIONS = types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix], resolve_provider=True)
_FINDINGS_PER_LINE = 3
_PATIENCE_S = 60.0
_PATIENCE_WITHOUT_A_FINDING_S = 10.0
_PATIENCE_IF_PROMPT_S = 0.1
"""Enough to queue the trials."""


async def code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    path, only = path_of(params.text_document.uri), params.context.only
    if not path or (only and types.CodeActionKind.QuickFix not in only):
        return []
    lines = range(params.range.start.line + 1, params.range.end.line + 2)
    scripts, version = ls.scripts.using(path), ls.documents.version(path)
    # An editor asks at every move of the cursor. Only a user who opens the menu waits for trials.
    wait = params.context.trigger_kind != types.CodeActionTriggerKind.Automatic
    for script in scripts:
        await _measure(ls, script, path, lines, wait)
    if ls.documents.version(path) != version:  # The lines that were asked about may be others by now.
        return []
    return [action for script in scripts for action in _actions(ls, script, path, lines, wait)]


def _offers(script: Script, path: str, lines: range) -> list[tuple[Offer, Diagnostic | None]]:
    found: dict[str, tuple[Offer, Diagnostic | None]] = {}
    for diagnostic in script.view.diagnostics_on(path, lines):
        for finding in diagnostic.findings[:_FINDINGS_PER_LINE]:
            for offer in script.offers.for_finding(finding):
                found.setdefault(offer.action, (offer, diagnostic))
    for index in script.view.conversions_on(path, lines):
        for offer in script.offers.all_for_model(index):
            found.setdefault(offer.action, (offer, None))
    if not found:
        for index, layer in script.view.layers_on(path, lines[0])[:1]:
            found = {offer.action: (offer, None) for offer in script.offers.for_layer(index, layer)}
    return list(found.values())


async def _measure(server: Server, script: Script, path: str, lines: range, wait: bool) -> None:
    is_flagged = bool(script.view.diagnostics_on(path, lines) or script.view.conversions_on(path, lines))
    # A cursor that lands on a cached finding is part of opening the file, which runs nothing.
    if not (wait or (is_flagged and script.has_run)):
        return

    async def all_measured() -> None:
        if wait and is_flagged and (run := server.tasks.run_in_progress(script.path)):
            await run.over.wait()
        if wait and is_flagged and (planning := script.planning):
            await asyncio.wait([asyncio.wrap_future(planning)])
        # A trial may strike an offer, and bring up another in its place.
        asked: set[str] = set()
        while offers := [each for each, _ in _offers(script, path, lines) if each.action not in asked]:
            asked.update(each.action for each in offers)
            tasks = scheduling.measure(server, script, offers, Urgency.AWAITED_FIX)
            for task in tasks if wait else ():
                await task.over.wait()
            if not (wait and tasks) or any(task.cancelled.is_set() for task in tasks):
                break

    patience_s = _PATIENCE_S if is_flagged else _PATIENCE_WITHOUT_A_FINDING_S
    if server.client_opts_for("promptQuickFixes"):
        patience_s = _PATIENCE_IF_PROMPT_S
    with contextlib.suppress(asyncio.TimeoutError):  # The trials go on, and the offers show as not measured.
        await asyncio.wait_for(all_measured(), patience_s)


def _actions(
    server: Server, script: Script, path: str, lines: range, is_asked: bool
) -> list[types.CodeAction]:
    shows_disabled = server.client_has("text_document.code_action.disabled_support")
    actions: list[types.CodeAction] = []
    converted: dict[int, types.Diagnostic] = {}
    offers = _offers(script, path, lines)
    if not all(are_current(server, offer.edits) for offer, _ in offers):
        script.forget_view()
        offers = _offers(script, path, lines)
    # An editor that takes no versions cannot refuse an old edit, so it gets one only once it is chosen.
    resolved = server.client_has("text_document.code_action.resolve_support.properties") or ()
    is_deferred = "edit" in resolved and not takes_versions(server)
    for offer, diagnostic in offers:
        title = f"{offer.title}. Not measured: {offer.not_measured}" if offer.not_measured else offer.title
        action = types.CodeAction(printable(title), types.CodeActionKind.QuickFix)
        if diagnostic:
            if id(diagnostic) not in converted:
                converted[id(diagnostic)] = to_lsp(diagnostic, script.view, server.documents)
            action.diagnostics = [converted[id(diagnostic)]]
        if offer.obstacle:
            action.disabled = types.CodeActionDisabled(f"{offer.obstacle}. The hover has the code to paste.")
        elif obstacle := obstacle_to_applying(server, offer.edits):
            action.disabled = types.CodeActionDisabled(obstacle)
        elif offer.is_pending and offer.expected and script.can_measure_fixes:
            if not (diagnostic or is_asked or offer.has_repairs):
                continue  # A healthy line gets no light bulb for a guess.
            if obstacle := obstacle_to_requesting(server, offer.edits):
                action.disabled = types.CodeActionDisabled(f"Its effect is not measured yet. {obstacle}")
            else:
                action.command = _measuring_command(server, script, offer)
        elif is_deferred:
            action.data = to_plain(DeferredEdit.of(offer.edits))
        else:
            action.edit = workspace_edit(server, offer.edits)
        if not action.disabled:
            action.is_preferred = diagnostic is not None and all(each.disabled for each in actions)
        if not action.disabled or (shows_disabled and (diagnostic or offer.has_repairs)):
            actions.append(action)
    return actions


def _measuring_command(server: Server, script: Script, offer: Offer) -> types.Command:
    arguments: list[object] = [server.documents.uri(script.path), offer.fix.conversion_index]
    if offer.has_repairs:
        return types.Command("Measure and apply", commands.REPAIR, arguments=arguments)
    return types.Command(
        "Measure and apply", commands.APPLY_PLAN, arguments=[*arguments, script.plan_id(offer)]
    )


def resolve(ls: Server, action: types.CodeAction) -> types.CodeAction:
    if action.data is not None:
        try:
            edits = from_plain(DeferredEdit, action.data).edits_if_current(ls)
        except MalformedError as error:
            raise JsonRpcInvalidParams(f"The action's data is {error}.") from None
        if edits is None:
            message = "The text has changed since this fix was offered. Ask for it again."
            raise JsonRpcException(message, types.LSPErrorCodes.ContentModified)
        action.edit = workspace_edit(ls, edits)
    return action
