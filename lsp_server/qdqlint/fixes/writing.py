"""Turns a fix of any kind into edits of the user's files."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import EditBuilder, NotEditableError, or_paste
from qdqlint.fixes.callers.isolation import for_this_script
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.data.python_data import python_literal
from qdqlint.fixes.dialects.data.yaml_data import YamlData
from qdqlint.fixes.dialects.registry import dialect_of
from qdqlint.fixes.late_config import move_config
from qdqlint.fixes.repairing.calls import RepairCalls
from qdqlint.fixes.repairing.repairs_file import repairs_file
from qdqlint.fixes.statements import insert_call, move_call
from qdqlint.fixes.syntax import argument
from qdqlint.report import Report
from qdqlint.report.repairs import LIBRARY_REPAIRS
from qdqlint.rules.fix_types import (
    Fix,
    InsertCall,
    MoveCall,
    MoveConfig,
    RenamePattern,
    RescaleArgument,
    SetConfig,
)
from qdqlint.source.edits import FileEdit
from qdqlint.source.layout import binds_tightly
from qdqlint.source.ranges import yaml_scalars
from qdqlint.source.wrapping import wrapped
from qdqlint.source.yaml_nodes import scalar


def edits_for(
    fix: Fix,
    report: Report,
    builder: EditBuilder,
    candidates: str | None = None,
    inputs: str | None = None,
    main_module: str | None = None,
) -> list[FileEdit]:
    """Empty if the text says so already. Raises `NotEditableError`.

    `candidates` and `inputs` are the settings, and `main_module` is what follows `-m`.
    """
    match fix:
        case SetConfig():
            has_our_repairs = not LIBRARY_REPAIRS.issuperset(fix.repairs)
            if fix.layers or fix.everywhere or not has_our_repairs:
                _set_config(fix, report, builder, candidates)
            if has_our_repairs:
                return _with_repairs(RepairCalls(fix, report, builder, inputs, main_module), report, builder)
        case RenamePattern():
            _rename_pattern(fix, builder)
        case InsertCall():
            insert_call(fix, builder)
        case MoveCall():
            move_call(fix, builder)
        case MoveConfig():
            move_config(fix, builder)
        case RescaleArgument():
            _rescale_argument(fix, builder)
    return _finished(report, builder)


def _finished(report: Report, builder: EditBuilder) -> list[FileEdit]:
    return [
        wrapped(x) if x.source.is_python else x for x in for_this_script(builder.finish(), report, builder)
    ]


def _set_config(fix: SetConfig, report: Report, builder: EditBuilder, candidates: str | None) -> None:
    if not (dialect := dialect_of(report.conversions[fix.conversion_index])):
        raise NotEditableError("this model was not quantized from a config that qdqlint saw")
    dialect.write(ConfigChange(fix, report, builder, candidates))


def _with_repairs(calls: RepairCalls, report: Report, builder: EditBuilder) -> list[FileEdit]:
    with or_paste(calls.snippet):
        importers = calls.write()
        edits = _finished(report, builder)
        return (
            [*edits, *repairs_file(importers, edits, report, builder)]
            if importers and not builder.skips_repairs_file
            else edits
        )


def _rescale_argument(fix: RescaleArgument, builder: EditBuilder) -> None:
    factors = f" * {fix.gain:.3g} {'-' if fix.offset < 0 else '+'} {abs(fix.offset):.3g}"
    found = builder.call(fix.location)
    if not (found and (given := argument(found[1], fix.position))):
        raise NotEditableError("the input is not written out in that call", f"batch{factors}")
    file, is_tight = found[0], binds_tightly(given)
    if not file.source.segment(given).endswith(factors):  # Else the fix was applied since the run.
        file.surround(given, "" if is_tight else "(", factors if is_tight else f"){factors}")


def _rename_pattern(fix: RenamePattern, builder: EditBuilder) -> None:
    """The name may stand in the override itself, or once in a list or a dict that a loop goes over."""
    if not fix.location or _rename_in_yaml(fix, builder):
        return
    found = builder.call(fix.location)
    file = found[0] if found else builder.file(fix.location.path)
    source = file.source
    for nodes in (ast.walk(found[1]) if found else (), source.nodes):
        strings = [node for node in nodes if isinstance(node, ast.Constant) and node.value == fix.old]
        if len(strings) == 1 and not isinstance(source.parent(strings[0]), ast.JoinedStr):
            file.replace(source.span(strings[0]), python_literal(fix.new, source.segment(strings[0])[-1]))
            return
    raise NotEditableError("the name is computed, or written in several places", python_literal(fix.new))


def _rename_in_yaml(fix: RenamePattern, builder: EditBuilder) -> bool:
    """False unless the pattern's own line is one of YAML. It may have been corrected since the run."""
    where = builder.moved(fix.location)
    source = where and builder.source(where.path)
    if not (where and source and any(yaml_scalars(source, where.line, each) for each in (fix.old, fix.new))):
        return False
    if not (data := YamlData.at(builder, where)):
        raise NotEditableError("the YAML around it cannot be read as a whole", scalar(fix.new))
    for each in data.scalars_on(where.line, fix.old):
        data.respell(each, fix.new)
    return True
