"""The command that makes the report's page."""

from __future__ import annotations

from typing import Any

from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.server.commands.arguments import script_that_ran
from qdqlint.server.server import Server


async def report(ls: Server, *arguments: Any) -> dict[str, str] | None:
    """`[script_uri]`. Returns `{html, script, title}`. It runs nothing: an editor may ask unprompted."""
    from qdqlint.page.render import render  # Most sessions never open it.
    from qdqlint.page.subject import Subject

    if not (script := await script_that_ran(ls, arguments)):
        return None
    await script.prepare_choices()
    record, uri = script.session.record, ls.documents.uri(script.path)
    if not (view := script.view if record else script.failure_view):
        raise JsonRpcInvalidParams(f"{script.name} has no results yet. Analyze it first.")
    choices = [script.choices(index) for index in range(len(view.report.conversions))]
    failure = script.failure_view or (None if script.run_is_due else view)
    html = render(Subject(view, record, script.staleness, failure, choices, uri))
    return {"html": html, "script": uri, "title": script.name}
