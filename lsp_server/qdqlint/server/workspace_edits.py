"""Edits as the editor takes them. One that was computed for other text must never be applied."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from qdqlint.printable import printable
from qdqlint.report.stamps import digest
from qdqlint.rules.wording import listed
from qdqlint.server.server import Server
from qdqlint.session.disk import on_disk
from qdqlint.source.edits import FileEdit, TextEdit
from qdqlint.source.text import Source

_ALL_OR_NOTHING = (types.FailureHandlingKind.Transactional, types.FailureHandlingKind.Undo)


class NotAppliedError(Exception):
    """An edit was not made. Its text tells the user so, and why."""


@dataclass(frozen=True, slots=True)
class DeferredEdit:
    """An edit that travels in a code action's `data`, and is checked against the text once it is chosen."""

    files: dict[str, tuple[str, tuple[TextEdit, ...]]]
    """For each path, the digest of the text that it was made for, and the changes. A new file has none."""

    @staticmethod
    def of(edits: Sequence[FileEdit]) -> DeferredEdit:
        return DeferredEdit({x.path: ("" if x.is_new else digest(x.before), x.edits) for x in edits})

    def edits_if_current(self, server: Server) -> list[FileEdit] | None:
        """None if one of its files has changed."""
        edits = []
        for path, (before, changes) in self.files.items():
            now = server.documents.source(path)
            if (digest(now.text) if now else "") != before:
                return None
            edits.append(FileEdit(path, now.text if now else "", changes, is_new=not now))
        return edits


def are_current(server: Server, edits: Sequence[FileEdit]) -> bool:
    """A file that is not open may have changed on disk without a word from the editor."""
    texts = ((server.documents.source(each.path), each) for each in edits)
    return all(not edit.is_new and now.text == edit.before if now else edit.is_new for now, edit in texts)


def obstacle_to_applying(server: Server, edits: Sequence[FileEdit]) -> str | None:
    operations = server.client_has("workspace.workspace_edit.resource_operations") or ()
    if types.ResourceOperationKind.Create in operations or not (new := [x for x in edits if x.is_new]):
        return None
    return f"This editor cannot create {os.path.basename(new[0].path)}. Run `qdqlint fix` in a terminal."


def obstacle_to_requesting(server: Server, edits: Sequence[FileEdit]) -> str | None:
    """An editor may take the edit of a code action, and still none that the server sends by itself."""
    if not server.client_has("workspace.apply_edit"):
        return "This editor takes no edits from a server. Run `qdqlint fix` in a terminal."
    return obstacle_to_applying(server, edits)


async def apply_edits(server: Server, edits: Sequence[FileEdit], label: str) -> None:
    """The one sender of `workspace/applyEdit`. Raises `NotAppliedError` unless the editor confirms it."""
    if obstacle := obstacle_to_requesting(server, edits):
        raise NotAppliedError(f"Nothing was changed. {obstacle}")
    for edit in edits:
        now = server.documents.source(edit.path)
        if not (edit.is_new if now is None else not edit.is_new and now.lines == edit.source.lines):
            name = server.scripts.name_of(edit.path)
            raise NotAppliedError(f"{name} differs from the text that was measured, so nothing was changed.")
    params = types.ApplyWorkspaceEditParams(workspace_edit(server, edits), printable(label))
    try:
        answer = await server.workspace_apply_edit_async(params)
    except JsonRpcException as error:
        answer = types.ApplyWorkspaceEditResult(False, error.message)
    if not (answer and answer.applied):
        raise NotAppliedError(_refusal(server, answer or types.ApplyWorkspaceEditResult(False)))


def _refusal(server: Server, answer: types.ApplyWorkspaceEditResult) -> str:
    reason = f": {answer.failure_reason.removesuffix('.')}" if answer.failure_reason else ""
    handling = server.client_has("workspace.workspace_edit.failure_handling")
    if answer.failed_change and handling not in _ALL_OR_NOTHING:
        return f"The editor stopped partway through the edit{reason}. Undo what it has changed."
    return f"The editor did not apply the edit{reason}."


def with_saving_advice(message: str, server: Server, edits: Sequence[FileEdit]) -> str:
    """An editor may save the files as it applies their edits."""
    on_disk_now = ((each, on_disk(each.path)) for each in edits)
    unsaved = [each.path for each, now in on_disk_now if not now or now.lines != Source(each.after).lines]
    names = listed([server.scripts.name_of(path) for path in unsaved])
    return f"{message} Save {names} to keep it." if unsaved else message


def takes_versions(server: Server) -> bool:
    return bool(server.client_has("workspace.workspace_edit.document_changes"))


def workspace_edit(server: Server, edits: Sequence[FileEdit]) -> types.WorkspaceEdit:
    """With versions where the client takes them, so that it refuses an edit that was made for other text."""
    documents = server.documents

    def converted(edit: FileEdit) -> list[types.TextEdit]:
        source = documents.source(edit.path) or edit.source
        return [types.TextEdit(documents.range(source, each.span), each.text) for each in edit.edits]

    created = [types.CreateFile(documents.uri(edit.path)) for edit in edits if edit.is_new]
    if not (created or takes_versions(server)):
        return types.WorkspaceEdit({documents.uri(edit.path): converted(edit) for edit in edits})
    identified = types.OptionalVersionedTextDocumentIdentifier
    files = ((identified(documents.uri(edit.path), documents.version(edit.path)), edit) for edit in edits)
    changes = (types.TextDocumentEdit(file, converted(edit)) for file, edit in files)
    return types.WorkspaceEdit(None, [*created, *changes])
