"""`file:` URIs. Reports have real paths, and an editor knows a file by the URI that it opened."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

_FILE = re.compile(r"file:(?://([^/]*))?(/[^?#]*)", re.IGNORECASE)
_DRIVE = re.compile(r"/([a-z]):(?=/|$)", re.IGNORECASE)


def unresolved_path(uri: str, windows: bool = os.name == "nt") -> str | None:
    """None for what is not a file of this machine."""
    if not (match := _FILE.match(uri)):
        return None
    host, path = unquote(match[1] or ""), unquote(match[2], errors="surrogateescape")
    if "\0" in path:
        return None
    if host.lower() not in ("", "localhost"):
        return f"//{host}{path}".replace("/", "\\") if windows else None
    if windows and (drive := _DRIVE.match(path)):
        path = f"{drive[1].upper()}:{path[drive.end() :] or '/'}"
    return path.replace("/", "\\") if windows else path


def path_of(uri: str) -> str | None:
    """Links are resolved, as they are in reports."""
    path = unresolved_path(uri)
    return os.path.realpath(path) if path else None


class FolderUris:
    """Gives a file the URI that the editor would use, from the URIs by which it has named folders."""

    def __init__(self) -> None:
        self._folders: dict[Path, str] = {}
        self._uris: dict[str, str] = {}

    def learn(self, folder_uri: str) -> None:
        """With the folders above it. The first URI of each stays."""
        uri = folder_uri.removesuffix("/")
        while not uri.endswith("/") and (path := path_of(uri)):
            self._folders.setdefault(Path(path), uri)
            uri = uri.rpartition("/")[0]
        self._uris.clear()

    def uri(self, path: str) -> str:
        if path not in self._uris:
            file = Path(path)
            known = next((folder for folder in file.parents if folder in self._folders), None)
            rest = known and quote(os.fsencode(file.relative_to(known).as_posix()))
            self._uris[path] = f"{self._folders[known]}/{rest}" if known else file.as_uri()
        return self._uris[path]
