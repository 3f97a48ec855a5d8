"""Makes a server with all of its features and commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lsprotocol import types

from qdqlint.server import code_actions, commands, completion, lifecycle, watching
from qdqlint.server.code_lens import code_lenses
from qdqlint.server.definition import definition
from qdqlint.server.hover import hover
from qdqlint.server.inlay_hints import inlay_hints
from qdqlint.server.server import Server

_FEATURES: dict[str, Callable[..., Any]] = {
    types.INITIALIZE: lifecycle.initialize,
    types.INITIALIZED: watching.initialized,
    types.SHUTDOWN: lifecycle.shutdown,
    types.TEXT_DOCUMENT_DID_OPEN: lifecycle.did_open,
    types.TEXT_DOCUMENT_DID_CHANGE: lifecycle.did_change,
    types.TEXT_DOCUMENT_DID_SAVE: lifecycle.did_save,
    types.TEXT_DOCUMENT_DID_CLOSE: lifecycle.did_close,
    types.WORKSPACE_DID_CHANGE_CONFIGURATION: lifecycle.did_change_configuration,
    types.WORKSPACE_DID_CHANGE_WATCHED_FILES: watching.did_change_watched_files,
    types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS: watching.did_change_workspace_folders,
    types.TEXT_DOCUMENT_HOVER: hover,
    types.TEXT_DOCUMENT_CODE_ACTION: code_actions.code_actions,
    types.CODE_ACTION_RESOLVE: code_actions.resolve,
    types.TEXT_DOCUMENT_CODE_LENS: code_lenses,
    types.TEXT_DOCUMENT_INLAY_HINT: inlay_hints,
    types.TEXT_DOCUMENT_DEFINITION: definition,
    types.TEXT_DOCUMENT_COMPLETION: completion.completion,
}
_OPTIONS = {
    types.TEXT_DOCUMENT_CODE_ACTION: code_actions.OPTIONS,
    types.TEXT_DOCUMENT_COMPLETION: completion.OPTIONS,
}


def create() -> Server:
    server = Server()
    for method, handler in _FEATURES.items():
        server.feature(method, _OPTIONS.get(method))(handler)
    for name, command in commands.COMMANDS.items():
        server.command(name)(command)
    return server
