"""Changes that happen outside the editor's documents: files on disk, and workspace folders."""

from __future__ import annotations

import os
from pathlib import Path

from lsprotocol import types

from qdqlint.server.server import Server
from qdqlint.server.uris import path_of


def initialized(ls: Server, params: types.InitializedParams) -> None:
    if ls.client_has("workspace.did_change_watched_files.dynamic_registration"):
        options = types.DidChangeWatchedFilesRegistrationOptions([types.FileSystemWatcher("**/*")])
        watching = types.Registration("qdqlint-files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        ls.client_register_capability(types.RegistrationParams([watching]))


def did_change_watched_files(ls: Server, params: types.DidChangeWatchedFilesParams) -> None:
    """Marks results stale, and runs nothing: a checkout or another program made this change, not a save."""
    paths = {path for change in params.changes if (path := path_of(change.uri))}
    touched = {script for path in {*paths, *map(os.path.dirname, paths)} for script in ls.scripts.using(path)}
    touched.update(script for script in ls.scripts.all() if any(map(script.session.may_depend_on, paths)))
    if any(os.path.basename(path) == "pyproject.toml" for path in paths):
        ls.scripts.reload_settings()
    elif not touched:
        return
    for script in touched:
        script.check_outside_code()
    ls.scripts.forget(lambda path: path in paths and not os.path.exists(path))
    ls.show_new_results()


def did_change_workspace_folders(ls: Server, params: types.DidChangeWorkspaceFoldersParams) -> None:
    for folder in params.event.added:
        ls.documents.folder_uris.learn(folder.uri)
    removed, added = (
        {path for each in folders if (path := path_of(each.uri))}
        for folders in (params.event.removed, params.event.added)
    )
    ls.scripts.folders = sorted(set(ls.scripts.folders) - removed | added)

    def has_left(path: str) -> bool:
        inside = Path(path).is_relative_to
        return any(map(inside, removed)) and not any(map(inside, ls.scripts.folders))

    ls.scripts.forget(has_left)
    ls.scripts.reload_settings()
    ls.show_new_results()
