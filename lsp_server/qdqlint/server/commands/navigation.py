"""The commands that find a line, or open one. Lines count from 1."""

from __future__ import annotations

import os
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.report import Location
from qdqlint.rules.finding import place_of
from qdqlint.server.commands.arguments import conversion_index, script_that_ran
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server
from qdqlint.server.uris import path_of

_MOST_LINES = 2**31 - 1
"""The protocol has no larger number."""


async def locate(ls: Server, *arguments: Any) -> dict[str, Any] | None:
    """`[script_uri, conversion_index, layer]` or `[script_uri, {path, line}]`. Returns `{uri, line}`."""
    if not (script := await script_that_ran(ls, arguments)):
        return None
    match arguments[1:]:
        case (index, str(name)):
            place = _place_of_layer(script, conversion_index(script, index), name)
        case ({"path": str(path), "line": line},) if _is_a_line(line):
            place = _moved(script, Location(path, line))
        case _:
            raise JsonRpcInvalidParams(
                "After the script must come a conversion's index and a layer's name, or {path, line}."
            )
    return {"uri": ls.documents.uri(place.path), "line": place.line}


def _place_of_layer(script: Script, index: int, name: str) -> Location:
    view, conversion = script.view, script.view.report.conversions[index]
    module = next((each for each in conversion.tree if each.name == name), None)
    if not (layer := view.diagnosis.layer(index, name)):
        raise JsonRpcInvalidParams(f"The last results of {script.name} have no layer {name!r}.")
    is_a_librarys = module.from_library if module else layer.library_definition is not None
    if is_a_librarys and (in_outline := view.diagnosis.outline_location(index, name)):
        return in_outline
    if not ((place := place_of(layer, conversion)) and (moved := view.move(place))):
        raise JsonRpcInvalidParams(f"{name} has no line in your code as it is now. Analyze the script again.")
    return moved


def _moved(script: Script, place: Location) -> Location:
    """The last run's failure refers to the text of that run, and all else to that of the results."""
    view, failed = script.view, script.failure_view
    failure = failed.report.failure if failed else None
    where = failure.location if failure else None
    is_failure = where is not None and (where.path, where.line) == (place.path, place.line)
    if failed and (is_failure or not script.session.record):
        view = failed
    name = os.path.basename(place.path)
    if not (view.source(place.path) and (moved := view.move(place))):
        raise JsonRpcInvalidParams(f"Line {place.line} of {name} is gone. Analyze the script again.")
    return moved


async def outline(ls: Server, *arguments: Any) -> str | None:
    """`[script_uri, conversion_index?]`. Opens an outline at its worst layer, and returns its URI."""
    if not (script := await script_that_ran(ls, arguments)):
        return None
    given = (*arguments[1:], None)[0]
    index = conversion_index(script, 0 if given is None else given)
    outlines = script.view.diagnosis.outlines.values()
    if not (found := next((x for x in outlines if given is None or x.conversion_index == index), None)):
        raise JsonRpcInvalidParams(
            "Only a model that a library built has an outline. This one's layers are in your own code."
        )
    found.write()  # The cache may have been cleared.
    flagged = (each.line for each in script.view.diagnostics_in(found.path) if each.severity != "hint")
    reveal(ls, uri := ls.documents.uri(found.path), next(flagged, 1))
    return uri


def reveal(ls: Server, *arguments: Any) -> None:
    """`[uri, line]`"""
    match arguments:
        case (str(uri), line) if path_of(uri) and _is_a_line(line):
            start = types.Range(types.Position(line - 1, 0), types.Position(line - 1, 0))
            if ls.client_has("window.show_document.support"):
                ls.window_show_document(types.ShowDocumentParams(uri, take_focus=True, selection=start))
        case _:
            raise JsonRpcInvalidParams("The arguments must be a file's URI and a line.")


def _is_a_line(value: Any) -> bool:
    return type(value) is int and 1 <= value <= _MOST_LINES
