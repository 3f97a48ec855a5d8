"""`textDocument/codeAction`: swaps of a layer's qconfig, and corrections of a misspelled name."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from lsprotocol import types

from qdqlint.server import runs
from qdqlint.server.diagnostics import to_lsp
from qdqlint.server.documents import path_of
from qdqlint.server.runner import Urgency
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.judgement import Diagnostic
from qdqlint.session.offers import Offer
from qdqlint.source.edits import FileEdit

_FINDINGS_PER_LINE = 3
_PATIENCE_S = 60.0
_PATIENCE_WITHOUT_A_FINDING_S = 10.0


def register(server: Server) -> None:
    options = types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix])
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, options)(code_actions)


async def code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    path, only = path_of(params.text_document.uri), params.context.only
    if not path or (only and types.CodeActionKind.QuickFix not in only):
        return []
    lines = range(params.range.start.line + 1, params.range.end.line + 2)
    actions = []
    for script in ls.scripts.using(path):
        # An editor asks at every move of the cursor. Only a user who opens the menu waits for trials.
        await _measure(
            ls, script, path, lines, wait=params.context.trigger_kind != types.CodeActionTriggerKind.Automatic
        )
        actions += _actions(ls, script, path, lines)
    return actions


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
    for offer, diagnostic in _offers(script, path, lines):
        action = types.CodeAction(offer.title, types.CodeActionKind.QuickFix)
        if diagnostic:
            if id(diagnostic) not in converted:
                converted[id(diagnostic)] = to_lsp(diagnostic, script.view, server.documents)
            action.diagnostics = [converted[id(diagnostic)]]
        if offer.obstacle:
            action.disabled = types.CodeActionDisabled(f"{offer.obstacle}. The hover has the code to paste.")
        elif offer.is_pending and offer.is_swap and script.can_measure_fixes:
            action.title, action.disabled = (
                offer.action,
                types.CodeActionDisabled("Its effect is not measured yet."),
            )
        else:
            action.edit = workspace_edit(server, offer.edits)
            action.is_preferred = diagnostic is not None and not any(each.edit for each in actions)
        if action.edit or (shows_disabled and diagnostic):
            actions.append(action)
    return actions


def workspace_edit(server: Server, edits: Sequence[FileEdit]) -> types.WorkspaceEdit:
    """With versions where the client takes them, so that it refuses an edit that was made for other text."""
    documents = server.documents
    changes = {
        edit.path: [types.TextEdit(documents.range(edit.source, each.span), each.text) for each in edit.edits]
        for edit in edits
    }
    workspace = server.client_capabilities.workspace
    if not (workspace and workspace.workspace_edit and workspace.workspace_edit.document_changes):
        return types.WorkspaceEdit({documents.uri(path): found for path, found in changes.items()})
    return types.WorkspaceEdit(
        document_changes=[
            types.TextDocumentEdit(
                types.OptionalVersionedTextDocumentIdentifier(documents.uri(path), documents.version(path)),
                found,
            )
            for path, found in changes.items()
        ]
    )
