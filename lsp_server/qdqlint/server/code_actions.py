"""`textDocument/codeAction`: swaps of a layer's qconfig, and corrections of a misspelled name."""

from __future__ import annotations

import asyncio

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams

from qdqlint.printable import printable
from qdqlint.report.plain import MalformedError, from_plain, to_plain
from qdqlint.server import runs
from qdqlint.server.diagnostics import to_lsp
from qdqlint.server.runner import Urgency
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of
from qdqlint.server.workspace_edits import HeldEdit, are_current, takes_versions, workspace_edit
from qdqlint.session.diagnosis import Diagnostic
from qdqlint.session.offers import Offer

_FINDINGS_PER_LINE = 3
_PATIENCE_S = 60.0
_PATIENCE_WITHOUT_A_FINDING_S = 10.0


def register(server: Server) -> None:
    options = types.CodeActionOptions(
        code_action_kinds=[types.CodeActionKind.QuickFix], resolve_provider=True
    )
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, options)(code_actions)
    server.feature(types.CODE_ACTION_RESOLVE)(resolve)


async def code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    path, only = path_of(params.text_document.uri), params.context.only
    if not path or (only and types.CodeActionKind.QuickFix not in only):
        return []
    lines = range(params.range.start.line + 1, params.range.end.line + 2)
    scripts, version = ls.scripts.using(path), ls.documents.version(path)
    for script in scripts:
        # An editor asks at every move of the cursor. Only a user who opens the menu waits for trials.
        await _measure(
            ls, script, path, lines, wait=params.context.trigger_kind != types.CodeActionTriggerKind.Automatic
        )
    if ls.documents.version(path) != version:  # The lines that were asked about may be others by now.
        return []
    return [action for script in scripts for action in _actions(ls, script, path, lines)]


def _offers(script: Script, path: str, lines: range) -> list[tuple[Offer, Diagnostic | None]]:
    found: dict[str, tuple[Offer, Diagnostic | None]] = {}
    for diagnostic in script.view.diagnostics_on(path, lines):
        for finding in diagnostic.findings[:_FINDINGS_PER_LINE]:
            for offer in script.offers.for_finding(finding):
                found.setdefault(offer.action, (offer, diagnostic))
    if not found:
        for run, layer in script.view.layers_on(path, lines[0])[:1]:
            found = {offer.action: (offer, None) for offer in script.offers.for_layer(run, layer)}
    return list(found.values())


async def _measure(server: Server, script: Script, path: str, lines: range, wait: bool) -> None:
    is_flagged = bool(script.view.diagnostics_on(path, lines))
    # A cursor that lands on a cached finding is part of opening the file, which runs nothing.
    if not (wait or (is_flagged and script.has_run)):
        return

    async def all_measured() -> None:
        if wait and is_flagged and (run := server.runner.run_in_progress(script.path)):
            await run.over.wait()
        offers = [offer for offer, _ in _offers(script, path, lines)]
        for task in runs.measure(server, script, offers, Urgency.AWAITED_FIX):
            if wait:
                await task.over.wait()

    waiting = asyncio.ensure_future(all_measured())
    done, _ = await asyncio.wait(
        [waiting], timeout=_PATIENCE_S if is_flagged else _PATIENCE_WITHOUT_A_FINDING_S
    )
    waiting.result() if done else waiting.cancel()


def _actions(server: Server, script: Script, path: str, lines: range) -> list[types.CodeAction]:
    text_document = server.client_capabilities.text_document
    shows_disabled = bool(
        text_document and text_document.code_action and text_document.code_action.disabled_support
    )
    actions: list[types.CodeAction] = []
    converted: dict[int, types.Diagnostic] = {}
    offers = _offers(script, path, lines)
    if not all(are_current(server, offer.edits) for offer, _ in offers):
        script.forget_view()
        offers = _offers(script, path, lines)
    # An editor that takes no versions cannot refuse an old edit, so it gets one only once it is chosen.
    is_held_back = _resolves_edits(server) and not takes_versions(server)
    for offer, diagnostic in offers:
        title = f"{offer.title}. Not measured: {offer.not_measured}" if offer.not_measured else offer.title
        action = types.CodeAction(printable(title), types.CodeActionKind.QuickFix)
        if diagnostic:
            if id(diagnostic) not in converted:
                converted[id(diagnostic)] = to_lsp(diagnostic, script.view, server.documents)
            action.diagnostics = [converted[id(diagnostic)]]
        if offer.obstacle:
            action.disabled = types.CodeActionDisabled(f"{offer.obstacle}. The hover has the code to paste.")
        elif offer.is_pending and offer.is_swap and script.can_measure_fixes:
            action.title, action.disabled = (
                printable(offer.action),
                types.CodeActionDisabled("Its effect is not measured yet."),
            )
        else:
            if is_held_back:
                action.data = to_plain(HeldEdit.of(offer.edits))
            else:
                action.edit = workspace_edit(server, offer.edits)
            action.is_preferred = diagnostic is not None and all(each.disabled for each in actions)
        if not action.disabled or (shows_disabled and diagnostic):
            actions.append(action)
    return actions


def _resolves_edits(server: Server) -> bool:
    text_document = server.client_capabilities.text_document
    support = text_document and text_document.code_action and text_document.code_action.resolve_support
    return bool(support and "edit" in support.properties)


def resolve(ls: Server, action: types.CodeAction) -> types.CodeAction:
    if action.data is not None:
        try:
            edits = from_plain(HeldEdit, action.data).released(ls)
        except MalformedError as error:
            raise JsonRpcInvalidParams(f"The action's data is {error}.") from None
        if edits is None:
            message = "The text has changed since this fix was offered. Ask for it again."
            raise JsonRpcException(message, types.LSPErrorCodes.ContentModified)
        action.edit = workspace_edit(ls, edits)
    return action
