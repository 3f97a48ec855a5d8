"""Which script and conversion a command is for. A model's file or an outline stands for its script."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.rules.wording import counted, listed
from qdqlint.server.scripts import Script, distinct_names
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of
from qdqlint.session.script_search import ScriptSearch
from qdqlint.settings import Settings, SettingsError, project_root

_MOST_CHOICES = 6


async def script_to_run(server: Server, arguments: Sequence[Any]) -> Script | None:
    """None if the user was asked which one, and chose none."""
    path = _saved_file(arguments)
    server.scripts.recall(path)
    analyzed = [each.path for each in server.scripts.using(path) if each.session.last_report]
    own = server.scripts.find(path)
    has_profile = any(each.script == path for each in _settings(server, path).profiles.values())
    search = ScriptSearch(server.scripts.folder_of(path) or str(project_root(Path(path))))
    if (own and own.session.record) or has_profile or search.is_script_by_itself(path):
        return _loaded(server, path)
    others = [each for each in analyzed if each != path]
    if not (candidates := others or await asyncio.to_thread(search.scripts_for, path)):
        name = os.path.basename(path)
        raise JsonRpcInvalidParams(
            f"{name} is not a script, and none was found that uses it. Open the script, and analyze that."
        )
    # One that only imports the file may be the training script, which must not run on a guess.
    is_certain = candidates == [path] or (
        len(candidates) == 1 and (others or search.quantizes(candidates[0]))
    )
    chosen = candidates[0] if is_certain else await _chosen(server, path, candidates)
    return _loaded(server, chosen) if chosen else None


async def script_that_ran(server: Server, arguments: Sequence[Any]) -> Script | None:
    """One with results or a failure. None if the user was asked which one, and chose none."""
    path = _saved_file(arguments)
    server.scripts.recall(path)
    users = [each for each in server.scripts.using(path) if each.session.record or each.failure_view]
    if not users:
        is_running = any(server.tasks.run_in_progress(each.path) for each in server.scripts.using(path))
        advice = "The run is under way." if is_running else "Analyze it first."
        raise JsonRpcInvalidParams(f"{server.scripts.name_of(path)} has no results yet. {advice}")
    paths = [each.path for each in users]
    paths = [path] if path in paths else paths
    chosen = paths[0] if len(paths) == 1 else await _chosen(server, path, paths)
    return next((each for each in users if each.path == chosen), None)


def conversion_index(script: Script, index: Any) -> int:
    count = len(script.view.report.conversions)
    if not count:
        raise JsonRpcInvalidParams(f"{script.name} has no results for a quantized model.")
    if type(index) is not int or index not in range(count):
        raise JsonRpcInvalidParams(
            f"{script.name} has no conversion {index!r}. It has {counted(count, 'conversion')}, from 0 on."
        )
    return index


def _saved_file(arguments: Sequence[Any]) -> str:
    if not arguments:
        raise JsonRpcInvalidParams("The first argument must be the URI of a saved script.")
    path = path_of(arguments[0]) if isinstance(arguments[0], str) else None
    if not path or not os.path.isfile(path):
        raise JsonRpcInvalidParams(
            f"The first argument must be the URI of a saved script, not {arguments[0]!r}."
        )
    return path


def _settings(server: Server, path: str) -> Settings:
    try:
        return server.scripts.load_settings(path)
    except SettingsError as error:
        raise JsonRpcInvalidParams(str(error)) from None


def _loaded(server: Server, path: str) -> Script:
    """With the settings as they are now. A run with the last good ones would hide their mistake."""
    _settings(server, path)
    server.scripts.reload_settings()
    return server.scripts.get(path)


async def _chosen(server: Server, path: str, scripts: Sequence[str]) -> str | None:
    names = distinct_names(scripts, server.scripts.folders)
    offered = [names[each] for each in scripts[:_MOST_CHOICES]]
    situation = f"{os.path.basename(path)} is used by {counted(len(scripts), 'script')}"
    rest = " For any other, open it." * (len(scripts) > len(offered))
    refusal = f"{situation}: {listed(list(names.values()), _MOST_CHOICES)}. Open the one that you mean."
    position = await server.ask(f"{situation}. Which one do you mean?{rest}", offered, refusal)
    return None if position is None else scripts[position]
