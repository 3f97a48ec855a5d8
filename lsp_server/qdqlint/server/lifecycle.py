"""Keeps up with the editor's documents and settings. Opening a file never runs anything."""

from __future__ import annotations

import os
from typing import Any

from lsprotocol import types

from qdqlint.server import scheduling
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of


def initialize(ls: Server, params: types.InitializeParams) -> None:
    uris = [folder.uri for folder in params.workspace_folders or ()] or [params.root_uri or ""]
    for uri in uris:
        ls.documents.folder_uris.learn(uri)
    ls.scripts.folders = list(filter(None, map(path_of, uris)))
    ls.scripts.editor_settings = _table(params.initialization_options, "settings") or {}


def shutdown(ls: Server, params: None) -> None:
    ls.tasks.cancel_all()


def did_open(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    document = params.text_document
    ls.documents.open(document.uri, document.text, document.version)
    if path := path_of(document.uri):
        ls.scripts.recall(path)
        for script in ls.scripts.using(path):
            script.check_outside_code()
        ls.show_results()


def did_change(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    document = params.text_document
    ls.documents.change(document.uri, params.content_changes, document.version)
    ls.show_edit(path_of(document.uri))


def did_save(ls: Server, params: types.DidSaveTextDocumentParams) -> None:
    path = path_of(params.text_document.uri)
    if path and os.path.basename(path) == "pyproject.toml":
        ls.scripts.reload_settings()
    for script in ls.scripts.all():
        if not (path and (script.uses(path) or script.session.may_depend_on(path))):
            continue
        script.check_outside_code()
        scheduling.after_save(ls, script)
    ls.show_new_results()


def did_close(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.documents.close(params.text_document.uri)
    ls.show_results()


def did_change_configuration(ls: Server, params: types.DidChangeConfigurationParams) -> None:
    if (table := _table(params.settings, "qdqlint")) is not None:
        ls.scripts.editor_settings = table
    ls.scripts.reload_settings()
    ls.show_new_results()


def _table(message: Any, key: str) -> dict[str, Any] | None:
    table = message.get(key) if isinstance(message, dict) else None
    return table if isinstance(table, dict) else None
