"""Chooses between the call that takes a torchao config and the one that made it, as the place of an edit."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import FoundCall, NotEditableError
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.torchao.configs import Config, loses_a_field
from qdqlint.fixes.syntax import resolved
from qdqlint.report import Override
from qdqlint.source.edits import EditableFile
from qdqlint.source.ranges import unaliased_callee


def is_by_name(override: Override) -> bool:
    """Whether it is an entry of an `FqnToConfig`."""
    return bool(override.pattern) and override.scope != "filter"


def place_to_edit(
    change: ConfigChange, override: Override, file: EditableFile, given: ast.expr, default: Config | None
) -> tuple[EditableFile, ast.expr]:
    """The argument `given`, or where its config was made if the argument also stands for other configs.

    Those are the configs of a loop's other models, or whatever else a parameter or a flag can choose.
    `default` is the new config, or None for a change with exceptions.
    """
    others = (
        x for each in change.report.conversions if each is not change.conversion for x in each.overrides
    )
    is_shared = any(each.used == override.used and each.built != override.built for each in others)
    is_chosen = not isinstance(resolved(file.source, given), ast.Call)
    if is_shared and override.scope == "filter" and not default:
        raise NotEditableError("a config by name admits no `filter_fn`, which other models need there")
    is_wanted = is_shared or (is_chosen and default and not is_by_name(override))
    if not (is_wanted and (origin := _own_origin(change, override))):
        return file, given
    home, made = origin
    if is_by_name(override) or not any(loses_a_field(each.source, made, default) for each in (home, file)):
        return origin
    if is_shared:
        raise NotEditableError("your code reads fields of the config, which the new one would not have")
    return file, given


def origin_to_change(change: ConfigChange, override: Override, default: Config) -> FoundCall | None:
    """Where a new default can go if the call is a library's, or does not show its config."""
    if is_by_name(override) or not (origin := _own_origin(change, override)):
        return None
    file, made = origin
    return origin if _is_of_torchao(file, made) and not loses_a_field(file.source, made, default) else None


def _is_of_torchao(file: EditableFile, made: ast.Call) -> bool:
    """Another library's config may be what made torchao's."""
    match file.source.top_level_names.get(ast.unparse(made.func).partition(".")[0]):
        case ast.ImportFrom(str(module)) | ast.Import([ast.alias(module)]):
            return module.partition(".")[0] == "torchao"
    return False


def _own_origin(change: ConfigChange, override: Override) -> FoundCall | None:
    """None unless it is written out, and is the one config of this call and of no other."""
    found = change.builder.call(override.built)
    if not (found and unaliased_callee(found[0].source, found[1]).endswith("Config")):
        return None
    if change.is_exported(*found):
        return None
    names = (each.id for each in ast.walk(found[1]) if isinstance(each, ast.Name))
    if not all(name in found[0].source.top_level_names for name in names):
        return None  # With a parameter or a loop's variable, that line makes other configs too.
    everywhere = (each for conversion in change.report.conversions for each in conversion.overrides)
    takers = {each.used for each in everywhere if each.built == override.built}
    configs = {each.built for each in change.conversion.overrides if each.used == override.used}
    return found if len(takers) == len(configs) == 1 else None
