"""`workspace/executeCommand`. A command starts its work and returns; `$/progress` follows it."""

from __future__ import annotations

import asyncio
import os
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.server import runs
from qdqlint.server.code_actions import workspace_edit
from qdqlint.server.documents import path_of
from qdqlint.server.runner import Task, Urgency
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.session.fixing import CannotFixError, Fixer, Outcome, goal_of
from qdqlint.session.workers import Observer
from qdqlint.settings import SettingsError

ANALYZE, CANCEL, FIX = "qdqlint.analyze", "qdqlint.cancel", "qdqlint.fix"


def register(server: Server) -> None:
    server.command(ANALYZE)(analyze)
    server.command(CANCEL)(cancel)
    server.command(FIX)(fix)


def analyze(ls: Server, *arguments: Any) -> None:
    """`[script_uri]`"""
    runs.analyze(ls, script_of(ls, arguments))


def cancel(ls: Server, *arguments: Any) -> None:
    ls.runner.cancel_all()


def fix(ls: Server, *arguments: Any) -> None:
    """`[script_uri, target_sqnr_db?, target_metric?]`. The target defaults to the threshold."""
    script = script_of(ls, arguments)
    sqnr_db, metric = (*arguments[1:3], None, None)[:2]
    if not all(target is None or type(target) in (int, float) for target in (sqnr_db, metric)):
        raise JsonRpcInvalidParams("A target must be a number.")
    session, changed, loop = script.session, runs.publisher(ls, script), asyncio.get_running_loop()

    def search(observer: Observer) -> None:
        if session.staleness() or session.failed:
            session.analyze(observer, changed=changed)
        try:
            if session.failed or not session.record or session.record.report.failure:
                raise CannotFixError("The script fails, so there is nothing to fix yet.")
            outcome = Fixer(session, goal_of(session.settings, sqnr_db, metric), observer).search()
        except CannotFixError as error:
            loop.call_soon_threadsafe(ls.warn, str(error))
        else:
            loop.call_soon_threadsafe(_conclude, ls, outcome)

    ls.runner.submit(
        Task(
            script.path, f"Fixing {os.path.basename(script.path)}", Urgency.ASKED, search, ls.show_new_results
        )
    )


def _conclude(server: Server, outcome: Outcome) -> None:
    summary = " ".join(outcome.summary)
    texts = (server.documents.source(edit.path) for edit in outcome.edits)
    if not outcome.reached:
        server.warn(f"The target is out of reach, so nothing was changed. The best found: {summary}")
    elif not outcome.edits:
        server.inform(f"The target is met already. {summary}")
    elif any(
        not now or now.lines != edit.source.lines for now, edit in zip(texts, outcome.edits, strict=True)
    ):
        server.warn(
            f"Your text differs from the saved one that was searched, so nothing was changed. {summary}"
        )
    else:
        server.workspace_apply_edit(
            types.ApplyWorkspaceEditParams(workspace_edit(server, outcome.edits), "qdqlint fix")
        )
        server.inform(summary)


def script_of(server: Server, arguments: tuple[Any, ...]) -> Script:
    path = path_of(arguments[0]) if arguments and isinstance(arguments[0], str) else None
    if not path or not os.path.isfile(path):
        raise JsonRpcInvalidParams(
            f"The first argument must be the URI of a saved script, not {arguments[:1]!r}."
        )
    try:
        server.scripts.load_settings(path)
    except SettingsError as error:
        raise JsonRpcInvalidParams(str(error)) from None
    server.scripts.reload_settings()
    return server.scripts.get(path)
