"""From a plan or a misspelled name to edits of the user's files."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable

from qdqlint.fixes.plan import Plan
from qdqlint.fixes.workspace import NotEditableError, Workspace
from qdqlint.report import Location, Report
from qdqlint.source.edits import FileEdit, string_literal

Dialect = Callable[[Plan, Report, Workspace, "str | None"], None]
"""Writes a plan into a workspace. The last argument is the `candidates` setting."""

_DIALECTS = {"pt2e": "pt2e.dialect", "eager": "eager", "fx": "fx.dialect", "torchao": "torchao"}
"""Modules with a `spell`. A script needs one of them, and `check` must start quickly."""


def spell(plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> list[FileEdit]:
    run = report.conversions[plan.run]
    if not run.config or run.flow not in _DIALECTS:
        raise NotEditableError("this model was not quantized from a config that qdqlint saw")
    dialect: Dialect = importlib.import_module(f"qdqlint.fixes.{_DIALECTS[run.flow]}").spell
    dialect(plan, report, workspace, candidates)
    return workspace.finish()


def rename(location: Location, old: str, new: str, workspace: Workspace) -> list[FileEdit]:
    """The name may stand in the rule itself, or once in a list or a dict that a loop makes rules of."""
    found = workspace.call(location)
    editor = found[0] if found else workspace.editor(location.path)
    for nodes in (ast.walk(found[1]) if found else (), editor.source.nodes):
        strings = [node for node in nodes if isinstance(node, ast.Constant) and node.value == old]
        if len(strings) == 1 and not isinstance(editor.source.parent(strings[0]), ast.JoinedStr):
            editor.replace(
                editor.source.span(strings[0]), string_literal(new, editor.source.segment(strings[0])[-1])
            )
            return workspace.finish()
    raise NotEditableError("the name is computed, or written in several places", string_literal(new))
