"""The commands that start and stop runs. They return at once, and `$/progress` follows the run."""

from __future__ import annotations

from typing import Any

from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.server import scheduling
from qdqlint.server.commands.arguments import script_to_run
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Urgency


async def analyze(ls: Server, *arguments: Any) -> None:
    """`[script_uri, profile?]`"""
    if not (script := await script_to_run(ls, arguments)):
        return
    if len(arguments) > 1 and (profile := arguments[1]) is not None:
        if profile not in script.session.settings.profiles_of(script.path):
            raise JsonRpcInvalidParams(f"{script.name} has no profile {profile!r}.")
        ls.scripts.chosen_profiles[script.path] = profile
        ls.scripts.reload_settings()
        script = ls.scripts.get(script.path)
    scheduling.run(ls, script, Urgency.ASKED, script.session.analyze)


def cancel(ls: Server, *arguments: Any) -> None:
    ls.tasks.cancel_all()
