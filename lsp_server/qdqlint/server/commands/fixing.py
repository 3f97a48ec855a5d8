"""The command that does what `qdqlint fix` does. It returns at once, and `$/progress` follows the search."""

from __future__ import annotations

import os
from typing import Any

from qdqlint.printable import printable
from qdqlint.server import scheduling
from qdqlint.server.commands.arguments import script_to_run
from qdqlint.server.fix_goal import goal_from
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.task_queue import Task, Urgency
from qdqlint.server.workspace_edits import NotAppliedError, apply_edits, with_saving_advice
from qdqlint.session.fixing import fixer
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.edits import FileEdit

_MOST_EFFECTS = 2
_WHERE = "The whole result is in qdqlint's output."


async def fix(ls: Server, *arguments: Any) -> None:
    """`[script_uri, target_sqnr_db?, target_metric?, goals?]`"""
    if not (script := await script_to_run(ls, arguments)):
        return
    session, goal = script.session, goal_from(arguments[1:], script.session.settings)
    outcome: fixer.FixResult | str = ""

    def search(callbacks: RunCallbacks) -> None:
        nonlocal outcome
        try:
            fixer.bring_up_to_date(session, callbacks)
            outcome = fixer.Fixer(session, goal, callbacks).search()
        except fixer.CannotFixError as error:
            outcome = str(error)

    def conclude() -> None:
        ls.show_new_results()
        if isinstance(outcome, str):
            ls.warn(f"{script.name} was not fixed. {outcome}")
        else:
            ls.start(_deliver(ls, script, outcome))

    scheduling.publish_results(ls, script)
    title = f"Fixing {script.name}"
    ls.tasks.submit(Task(script.path, title, Urgency.ASKED, search, conclude, is_a_search=True))


async def _deliver(server: Server, script: Script, result: fixer.FixResult) -> None:
    """A notification shows only a line or two, so the whole result goes to the log."""
    effects, tell, remarks = " ".join(result.effects[:_MOST_EFFECTS]), server.warn, []
    if not result.reached or result.is_inconclusive:
        verdict = f"{result.why_no_edit}, so nothing was changed."
        brief = f"{verdict} The best found: {effects}"
    elif not result.edits:
        verdict, tell = f"{result.why_no_edit}, so nothing was changed.", server.inform
        brief = f"{verdict} {effects}"
    else:
        try:
            await apply_edits(server, result.edits, "qdqlint fix")
        except NotAppliedError as error:
            verdict = str(error)
            brief = f"{verdict} {effects}"
        else:
            verdict, tell = with_saving_advice("The edit is applied.", server, result.edits), server.inform
            brief, remarks = f"{effects} {verdict}", [f"{fixer.REST_NOT_RUN}."]
    diff = map(_diff, result.edits)
    heading = printable(f"── The result of fixing {script.name} ──")
    server.log("\n".join([heading, printable(verdict), *result.summary, *remarks, *diff]))
    tell(f"{brief} {_WHERE}")


def _diff(edit: FileEdit) -> str:
    if edit.is_new:
        return f"A new file: {printable(edit.path)}"
    return edit.diff(printable(os.path.basename(edit.path))).rstrip("\r\n")
