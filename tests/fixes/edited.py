"""Applies a fix to a script in memory, in each kind of line end and indentation."""

import ast
import textwrap

from qdqlint.fixes.builder import EditBuilder
from qdqlint.report import Location
from qdqlint.source.anchors import anchors
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

PATH = "/project/quantize.py"
LAYOUTS = {
    "plain": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("    ", "\t"),
    "no last line end": lambda text: text.removesuffix("\n"),
}


def script(text):
    return textwrap.dedent(text).lstrip("\n")


def place(text, function, path=PATH):
    """Of the script's only call of that name."""
    (call,) = (each for each in Source(text).calls_by_end.values() if callee(each) == function)
    return Location(path, call.func.end_lineno, (call.end_lineno, call.end_col_offset))


def builder_for(ran, now=None):
    """`ran` is the text that the locations refer to, and `now` the text to edit."""
    old, new = Source(ran), Source(now or ran)
    return EditBuilder(lambda path: new if path == PATH else Source(ran), anchors(old, new).move)


def text_after(edits):
    (edit,) = edits
    ast.parse(edit.after)
    return edit.after
