"""Carries paths between this machine and a launcher's side."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from qdqlint.report import Location, Report
from qdqlint.report.messages import Request


class PathTranslation:
    """One direction of a path map. The longest prefix wins, and a path under none stays as it is."""

    def __init__(self, prefixes: Iterable[tuple[str, str]], separators: tuple[str, str] = ("/", "/")) -> None:
        self._old, self._new = separators
        pairs = ((old.rstrip(self._old), new.rstrip(self._new)) for old, new in prefixes)
        self._prefixes = dict(sorted(pairs, key=lambda pair: -len(pair[0])))
        choices = "|".join(re.escape(prefix) for prefix in self._prefixes if prefix) or "(?!)"
        self._in_text = re.compile(rf"""(?<![\w./\\~-])(?:{choices})(?=[/\\"'`:,)\n]|$)""")

    def covers(self, path: str) -> bool:
        return self._prefix_of(path) is not None

    def _prefix_of(self, path: str) -> str | None:
        return next((old for old in self._prefixes if (path + self._old).startswith(old + self._old)), None)

    def path(self, path: str) -> str:
        old = self._prefix_of(path)
        if old is None:
            return path
        return self._prefixes[old] + path[len(old) :].replace(self._old, self._new) or self._new

    def text(self, text: str) -> str:
        return self._in_text.sub(lambda match: self._prefixes[match[0]], text)

    def data(self, value: Any) -> Any:
        """Any part of a report or its metadata. The text of the user's files is left alone."""
        match value:
            case str():
                return self.text(value) if "/" in value else value
            case Location():
                return dataclasses.replace(value, path=self.path(value.path))
            case tuple():
                return tuple(map(self.data, value))
            case dict():
                return {self.path(key): self.data(item) for key, item in value.items()}
            case Report() if value.sources:
                rest = self.data(dataclasses.replace(value, sources={}))
                sources = {self.path(path): text for path, text in value.sources.items()}
                return dataclasses.replace(rest, script=self.path(value.script), sources=sources)
        if names := getattr(value, "__dataclass_fields__", None):
            return type(value)(**{name: self.data(getattr(value, name)) for name in names})
        return value


def to_remote(path_map: Mapping[str, str]) -> PathTranslation:
    return PathTranslation(path_map.items(), (os.sep, "/"))


def to_local(path_map: Mapping[str, str], real_folders: Iterable[str] = ()) -> PathTranslation:
    """Reports name real paths, and a home folder on a cluster is often a link."""
    prefixes = [*zip(path_map.values(), path_map, strict=True), *zip(real_folders, path_map, strict=False)]
    return PathTranslation(prefixes, ("/", os.sep))


def remote_request(request: Request, path_map: Mapping[str, str]) -> Request:
    there = to_remote(path_map)
    functions: dict[str, Any] = {
        name: there.path(reference)
        for name in ("inputs", "metric", "candidates", "loss")
        if (reference := getattr(request.measuring, name))
    }
    # The project is where our own runs must not write, so it has to be a folder over there.
    mapped = (local for local in path_map if to_remote({local: "/"}).covers(request.script))
    project = request.project if there.covers(request.project) else next(mapped, request.project)
    return dataclasses.replace(
        request,
        script=there.path(request.script),
        cwd=setting_there(request.cwd, there),
        project=there.path(project),
        args=tuple(map(there.text, request.args)),
        measuring=dataclasses.replace(request.measuring, **functions),
        edited_sources={there.path(path): text for path, text in request.edited_sources.items()},
        earlier_setup=there.data(request.earlier_setup),
        dump_dir=request.dump_dir and there.path(request.dump_dir),
        folders=tuple(path_map.values()),
        is_remote=True,
    )


def setting_there(path: str, there: PathTranslation) -> str:
    """`~` is the home folder over there, and a relative path starts beside the settings file there."""
    written = getattr(path, "written", path)
    return written if written.startswith("~") else there.path(written if written.startswith("/") else path)
