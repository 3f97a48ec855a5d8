"""Writes a new default into the `qconfig_spec` of `quantize_dynamic`."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.arguments import own_value
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import inline

_TYPES = {name.lower(): name for name in ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell")}


def change_spec(
    change: ConfigChange,
    file: EditableFile,
    call: ast.Call,
    qconfig: Code,
    broad_rules: Collection[str],
) -> None:
    """`broad_rules` are the patterns of the entries that stand in for a default, where there is none."""
    builder, given = change.builder, argument(call, 1, "qconfig_spec")

    def entries(keys: Iterable[str]) -> Code:
        return Code.join(", ", (qconfig.inside(f"{key}: ") for key in keys))

    types = dict.fromkeys(f"torch.nn.{_TYPES.get(each.op, 'Linear')}" for each in change.followers)
    by_type = entries(types).inside("", "", Import("torch"))

    match spec := given and own_value(change, file, given):
        case ast.Call(ast.Attribute(ast.Name("dict"), "fromkeys"), [_, old]):
            builder.wrap(file, old, qconfig)
        case ast.Set(keys) if not any(isinstance(each, ast.Starred) for each in keys):
            builder.wrap(file, spec, entries(inline(file.source, each) for each in keys).inside("{", "}"))
        case ast.Dict(keys, values) if broad_rules or all(keys):
            for key, old in zip(keys, values, strict=True):
                if key and (_pattern_of(key) in broad_rules if broad_rules else _is_a_default(key, old)):
                    builder.wrap(file, old, qconfig)
        case None:
            file.add_last(call, builder.use(file, by_type.inside("qconfig_spec={", "}"), call))
        case ast.Constant(None):
            builder.wrap(file, spec, by_type.inside("{", "}"))
        case _ if broad_rules:
            raise NotEditableError("the `qconfig_spec` is not written out for that call alone")
        case _ if given and any(x.excludes and x.dialect == "dynamic" for x in change.conversion.overrides):
            # Only a dict can leave a layer out, and that entry has to stay.
            builder.wrap(file, given, Code.join(", ", [ORIGINAL.inside("{**"), by_type.inside("", "}")]))
        case _ if given:
            file.surround(given, "dict.fromkeys(", f", {builder.use(file, qconfig, call)})")


def _pattern_of(key: ast.expr) -> object:
    """A module's name, or a class's."""
    return key.value if isinstance(key, ast.Constant) else ast.unparse(key).rpartition(".")[2]


def _is_a_default(key: ast.expr, qconfig: ast.expr) -> bool:
    """An entry for one layer is an exception, and None keeps its layers in float."""
    return not (isinstance(key, ast.Constant) and key.value) and not isinstance(qconfig, ast.Constant)
