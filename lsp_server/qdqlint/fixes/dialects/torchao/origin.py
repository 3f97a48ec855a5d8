"""Chooses between the call that takes a torchao config and the one that made it, as the place of an edit."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import FoundCall, NotEditableError
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import resolved
from qdqlint.report import Override
from qdqlint.source.edits import EditableFile
from qdqlint.source.ranges import callee


def is_by_name(override: Override) -> bool:
    """Whether it is an entry of an `FqnToConfig`."""
    return bool(override.pattern) and override.scope != "filter"


def origin_to_edit(
    change: ConfigChange, override: Override, file: EditableFile, given: ast.expr, has_exceptions: bool
) -> FoundCall | None:
    """Where the config was made, if an edit of the argument `given` would take the place of other configs.

    Those are the configs of a loop's other models, or whatever else a parameter or a flag can choose.
    """
    others = (each for each in change.report.conversions if each is not change.conversion)
    if any(x.used == override.used and x.built != override.built for each in others for x in each.overrides):
        if override.scope == "filter" and has_exceptions:
            raise NotEditableError("a config by name admits no `filter_fn`, which other models need there")
        return _own_origin(change, override)
    # Other code may read the config's fields, so its class must stay.
    is_chosen = not isinstance(resolved(file.source, given), ast.Call)
    return (
        _own_origin(change, override) if is_chosen and not (has_exceptions or is_by_name(override)) else None
    )


def _own_origin(change: ConfigChange, override: Override) -> FoundCall | None:
    """None unless it is written out, and is the one config of this call and of no other."""
    found = change.builder.call(override.built)
    if not (found and callee(found[1]).endswith("Config")) or change.is_exported(*found):
        return None
    everywhere = (each for conversion in change.report.conversions for each in conversion.overrides)
    takers = {each.used for each in everywhere if each.built == override.built}
    configs = {each.built for each in change.conversion.overrides if each.used == override.used}
    return found if len(takers) == len(configs) == 1 else None
