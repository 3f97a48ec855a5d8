"""Edits as the editor takes them. One that was computed for other text must never be applied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lsprotocol import types

from qdqlint.report.stamps import digest
from qdqlint.server.server import Server
from qdqlint.source.edits import FileEdit, TextEdit


@dataclass(frozen=True, slots=True)
class DeferredEdit:
    """An edit that travels in a code action's `data`, and is checked against the text once it is chosen."""

    files: dict[str, tuple[str, tuple[TextEdit, ...]]]
    """For each path, the digest of the text that it was made for, and the changes."""

    @staticmethod
    def of(edits: Sequence[FileEdit]) -> DeferredEdit:
        return DeferredEdit({each.path: (digest(each.before), each.edits) for each in edits})

    def edits_if_current(self, server: Server) -> list[FileEdit] | None:
        """None if one of its files has changed."""
        edits = []
        for path, (before, changes) in self.files.items():
            if not (now := server.documents.source(path)) or digest(now.text) != before:
                return None
            edits.append(FileEdit(path, now.text, changes))
        return edits


def are_current(server: Server, edits: Sequence[FileEdit]) -> bool:
    """A file that is not open may have changed on disk without a word from the editor."""
    return all((now := server.documents.source(each.path)) and now.text == each.before for each in edits)


def takes_versions(server: Server) -> bool:
    return bool(server.client_has("workspace.workspace_edit.document_changes"))


def workspace_edit(server: Server, edits: Sequence[FileEdit]) -> types.WorkspaceEdit:
    """With versions where the client takes them, so that it refuses an edit that was made for other text."""
    documents = server.documents

    def converted(edit: FileEdit) -> list[types.TextEdit]:
        source = documents.source(edit.path) or edit.source
        return [types.TextEdit(documents.range(source, each.span), each.text) for each in edit.edits]

    if not takes_versions(server):
        return types.WorkspaceEdit({documents.uri(edit.path): converted(edit) for edit in edits})
    identified = types.OptionalVersionedTextDocumentIdentifier
    files = ((identified(documents.uri(edit.path), documents.version(edit.path)), edit) for edit in edits)
    return types.WorkspaceEdit(None, [types.TextDocumentEdit(file, converted(edit)) for file, edit in files])
