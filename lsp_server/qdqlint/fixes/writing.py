"""Turns a fix of any kind into edits of the user's files."""

from __future__ import annotations

from functools import partial

from qdqlint.fixes.builder import EditBuilder, NotEditableError, or_paste
from qdqlint.fixes.callers.isolation import for_this_script
from qdqlint.fixes.callers.others import OtherScripts
from qdqlint.fixes.dialects.change import ConfigChange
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
from qdqlint.source.unused_imports import without_unused_imports
from qdqlint.source.wrapping import wrapped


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
            from qdqlint.fixes.renaming import rename_pattern  # `check` must start quickly.

            rename_pattern(fix, builder)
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
    others = OtherScripts(report)

    def tidied(edit: FileEdit) -> FileEdit:
        return wrapped(without_unused_imports(edit, partial(others.may_import, edit.path)))

    edits = for_this_script(builder.finish(), report, builder, others)
    return [tidied(each) if each.source.is_python else each for each in edits]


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
