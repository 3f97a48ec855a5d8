"""`workspace/executeCommand`. A command starts its work and returns; `$/progress` follows it."""

from __future__ import annotations

import asyncio
import os
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.report.yaml_text import is_yaml
from qdqlint.server import scheduling
from qdqlint.server.fix_goal import goal_from
from qdqlint.server.repair_action import REPAIR, measure_and_apply
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Task, Urgency
from qdqlint.server.uris import path_of
from qdqlint.server.workspace_edits import obstacle_to_applying, workspace_edit
from qdqlint.session.fixing import fixer
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import SettingsError
from qdqlint.source.entry_points import conversion_lines

ANALYZE, CANCEL, FIX = "qdqlint.analyze", "qdqlint.cancel", "qdqlint.fix"
REPORT, OUTLINE, REVEAL = "qdqlint.report", "qdqlint.outline", "qdqlint.reveal"


def analyze(ls: Server, *arguments: Any) -> None:
    """`[script_uri, profile?]`"""
    script = script_of(ls, arguments)
    if len(arguments) > 1:
        if arguments[1] not in script.session.settings.profiles_of(script.path):
            raise JsonRpcInvalidParams(f"{script.name} has no profile {arguments[1]!r}.")
        ls.scripts.chosen_profiles[script.path] = arguments[1]
        script = script_of(ls, arguments)
    scheduling.run(ls, script, Urgency.ASKED, script.session.analyze)


def report(ls: Server, *arguments: Any) -> dict[str, str]:
    """`[script_uri]`. Returns `{html}`."""
    from qdqlint.page.render import render  # Most sessions never open it.

    script = script_of(ls, arguments)
    if not script.session.record:
        raise JsonRpcInvalidParams(f"{script.name} has no results yet. Analyze it first.")
    return {"html": render(script.view, script.session.record, script.staleness)}


def outline(ls: Server, *arguments: Any) -> str:
    """`[script_uri, conversion_index?]`. Opens the outline of a library's model, and returns its URI."""
    outlines = script_of(ls, arguments).view.diagnosis.outlines.values()
    found = next((each for each in outlines if arguments[1:2] in ((), (each.conversion_index,))), None)
    if not found:
        raise JsonRpcInvalidParams("Only a model that a library built has an outline.")
    reveal(ls, uri := ls.documents.uri(found.path), 1)
    return uri


def reveal(ls: Server, *arguments: Any) -> None:
    """`[uri, line]`, with the line counted from 1."""
    match arguments:
        case (str(uri), int(line)) if path_of(uri) and line > 0:
            start = types.Range(types.Position(line - 1, 0), types.Position(line - 1, 0))
            if ls.client_has("window.show_document.support"):
                ls.window_show_document(types.ShowDocumentParams(uri, take_focus=True, selection=start))
        case _:
            raise JsonRpcInvalidParams("The arguments must be a file's URI and a line.")


def cancel(ls: Server, *arguments: Any) -> None:
    ls.tasks.cancel_all()


def fix(ls: Server, *arguments: Any) -> None:
    """`[script_uri, target_sqnr_db?, target_metric?, goals?]`"""
    script = script_of(ls, arguments)
    goal = goal_from(arguments[1:], script.session.settings)
    session, loop = script.session, asyncio.get_running_loop()
    scheduling.publish_results(ls, script)

    def search(callbacks: RunCallbacks) -> None:
        try:
            fixer.bring_up_to_date(session, callbacks)
            result = fixer.Fixer(session, goal, callbacks).search()
        except fixer.CannotFixError as error:
            loop.call_soon_threadsafe(ls.warn, str(error))
        else:
            loop.call_soon_threadsafe(_conclude, ls, result)

    ls.tasks.submit(Task(script.path, f"Fixing {script.name}", Urgency.ASKED, search, ls.show_new_results))


def repair(ls: Server, *arguments: Any) -> None:
    """`[script_uri, conversion_index?]`. Measures the model's fix with repairs, and applies it."""
    script, index = script_of(ls, arguments), (*arguments[1:], 0)[0]
    if type(index) is not int or index not in range(len(script.view.report.conversions)):
        raise JsonRpcInvalidParams(f"{script.name} has no results for a conversion {index!r}.")
    measure_and_apply(ls, script, index)


def _conclude(server: Server, result: fixer.FixResult) -> None:
    summary = " ".join(result.summary)
    texts = ((server.documents.source(edit.path), edit) for edit in result.edits)
    if not result.reached:
        server.warn(f"The target is out of reach, so nothing was changed. The best found: {summary}")
    elif not result.edits:
        server.inform(f"{result.why_no_edit}. {summary}")
    elif any(x.is_new or now.lines != x.source.lines if now else not x.is_new for now, x in texts):
        server.warn(
            f"Your text differs from the saved one that was searched, so nothing was changed. {summary}"
        )
    elif obstacle := obstacle_to_applying(server, result.edits):
        server.warn(f"Nothing was changed. {obstacle} {summary}")
    else:
        server.workspace_apply_edit(
            types.ApplyWorkspaceEditParams(workspace_edit(server, result.edits), "qdqlint fix")
        )
        server.inform(f"{summary} {fixer.REST_NOT_RUN}.")


def script_of(server: Server, arguments: tuple[Any, ...]) -> Script:
    path = path_of(arguments[0]) if arguments and isinstance(arguments[0], str) else None
    if not path or not os.path.isfile(path):
        raise JsonRpcInvalidParams(
            f"The first argument must be the URI of a saved script, not {arguments[:1]!r}."
        )
    users = [each.path for each in server.scripts.using(path) if each.session.record]
    if users and path not in users and not conversion_lines(server.documents.source(path)):
        path = users[0]  # A model file or an outline stands for its script.
    if is_yaml(path):
        raise JsonRpcInvalidParams(f"No analyzed script reads {os.path.basename(path)}. Analyze the script.")
    try:
        server.scripts.load_settings(path)
    except SettingsError as error:
        raise JsonRpcInvalidParams(str(error)) from None
    server.scripts.reload_settings()
    return server.scripts.get(path)


COMMANDS = {
    ANALYZE: analyze,
    CANCEL: cancel,
    FIX: fix,
    REPAIR: repair,
    REPORT: report,
    OUTLINE: outline,
    REVEAL: reveal,
}
