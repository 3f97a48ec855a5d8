"""`textDocument/codeLens`: starts the first run, and sums up each conversion on its line."""

from __future__ import annotations

import ast
import time
from collections.abc import Iterator

from lsprotocol import types

from qdqlint.rules.summary import headline
from qdqlint.rules.wording import age
from qdqlint.server import commands
from qdqlint.server.documents import path_of
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

_CONVERSIONS = {"convert_pt2e"}


def register(server: Server) -> None:
    server.feature(types.TEXT_DOCUMENT_CODE_LENS)(code_lenses)


def code_lenses(ls: Server, params: types.CodeLensParams) -> list[types.CodeLens]:
    path = path_of(params.text_document.uri)
    source = path and ls.documents.source(path)
    if not path or not source:
        return []
    found = [lens for script in ls.scripts.using(path) for lens in _of_results(ls, script, path)]
    if not found:
        start = types.Command("Analyze with qdqlint", commands.ANALYZE, arguments=[params.text_document.uri])
        found = [(line, start) for line in _conversion_lines(source)]
    return [
        types.CodeLens(ls.documents.range(source, source.line_span(line)), command) for line, command in found
    ]


def _of_results(server: Server, script: Script, path: str) -> Iterator[tuple[int, types.Command]]:
    record, uri = script.session.record, server.documents.uri(script.path)
    for run in record.report.runs if record else ():
        moved = run.location and script.view.move(run.location)
        if record and moved and moved.path == path:
            state = f"stale: {script.staleness}" if script.staleness else age(time.time() - record.created_at)
            yield (
                moved.line,
                types.Command(" · ".join([*headline(run), state]), commands.ANALYZE, arguments=[uri]),
            )


def _conversion_lines(source: Source) -> list[int]:
    imports = (node for node in source.nodes if isinstance(node, ast.ImportFrom))
    names = _CONVERSIONS | {
        alias.asname for node in imports for alias in node.names if alias.name in _CONVERSIONS
    }
    return sorted({call.lineno for call in source.calls_by_end.values() if callee(call) in names})
