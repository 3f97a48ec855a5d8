"""The `ComposableQuantizer` whose first members take single layers away from the user's quantizer."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Collection, Sequence
from itertools import pairwise

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import NONE, ORIGINAL, Code
from qdqlint.fixes.dialects.insertion_point import InsertionPoint
from qdqlint.fixes.dialects.pt2e.configs import X86, XNNPACK
from qdqlint.fixes.dialects.pt2e.definitions import COMPOSABLE, IN_LAYERS, KEEP_FLOAT
from qdqlint.report import Layer
from qdqlint.source.edits import Editor, Import, string_literal
from qdqlint.source.layout import block_of, inline
from qdqlint.source.ranges import callee

_WIDTH = 80


def selector_of(layer: Layer) -> str:
    """The name by which `in_layers` finds the layer."""
    if layer.fqn == layer.module:
        return layer.fqn
    return f"{layer.module}.{layer.op.rstrip('0123456789')}".lstrip(".")


def member_for(dialect: str, config: Code | None, layers: Sequence[Layer], quote: str) -> list[Code]:
    names = list(dict.fromkeys(string_literal(selector_of(layer), quote) for layer in layers))
    if dialect == "x86" and all(layer.fqn == layer.module for layer in layers):
        start, needed = (
            "X86InductorQuantizer()\n.set_module_name_qconfig(",
            Import(X86, "X86InductorQuantizer"),
        )
        return [(config or NONE).inside(f"{start}{name}, ", ")", needed) for name in names]
    if config is None:
        return [Code(f"KeepFloat({_in_layers(names)})", (IN_LAYERS, KEEP_FLOAT))]
    if dialect != "xnnpack":
        raise NotEditableError(
            f"your quantizer has no rule that qdqlint knows for {layers[0].fqn} alone", config.snippet
        )
    start, end = "XNNPACKQuantizer()\n.set_global(", f")\n.set_filter_function({_in_layers(names)})"
    return [config.inside(start, end, Import(XNNPACK, "XNNPACKQuantizer"), IN_LAYERS)]


def _in_layers(names: Sequence[str]) -> str:
    if sum(map(len, names)) <= _WIDTH or len(names) == 1:
        return f"in_layers({', '.join(names)})"
    return "in_layers(\n" + "".join(f"    {name},\n" for name in names) + ")"


def composite_of(members: Sequence[Code]) -> Code:
    joined = Code.join(",\n", members)
    lines = textwrap.indent(f"{joined.text},\n", "    ")
    return Code(f"ComposableQuantizer([\n{lines}])", (COMPOSABLE, *joined.needs))


def existing_members(point: InsertionPoint) -> list[ast.expr]:
    """Of a composite at the point, or of one that an edit since the last run has put around or after it."""
    source = point.editor.source
    nearby: list[ast.AST] = [point.expression, *list(source.ancestors(point.expression))[1:2]]
    if statement := point.statement:
        later = (each for each in block_of(source, statement) if each.lineno > statement.lineno)
        assignments = (each for each in later if isinstance(each, ast.Assign))
        nearby += [each.value for each in assignments if point.is_variable(each.targets[0])][:1]
    for node in nearby:
        match node:
            case ast.Call(args=[ast.List([_, *_] as members)]) if callee(node) == COMPOSABLE.name:
                return members
    return []


def add_members(point: InsertionPoint, members: Sequence[Code], names: Collection[str]) -> None:
    """`names` are the layers of `members`, which lose whatever an earlier fix gave them."""
    # Every XNNPACKQuantizer claims all cats, whatever its filter says, so float must come first.
    floats = [each for each in members if each.text.startswith(KEEP_FLOAT.name)]
    others = [each for each in members if each not in floats]
    if existing := existing_members(point):
        first_other = next((each for each in existing if not _keeps_float(each)), existing[-1])
        for group, following in ((floats, existing[0]), (others, first_other)):
            if group:
                point.editor.add_items(following, list(map(point.use, group)))
        _remove_names(point.editor, existing, names)
    elif point.statement and point.variable:
        composite = composite_of([*floats, *others, Code(point.variable)])
        point.editor.add_after(point.statement, f"{point.variable} = {point.use(composite)}")
    else:
        point.wrap(composite_of([*floats, *others, ORIGINAL]))


def _remove_names(editor: Editor, members: Sequence[ast.expr], names: Collection[str]) -> None:
    for member, following in pairwise(members):
        for call in ast.walk(member):
            if not (
                isinstance(call, ast.Call) and callee(call) in (IN_LAYERS.name, "set_module_name_qconfig")
            ):
                continue
            given = [each for each in call.args if isinstance(each, ast.Constant) and type(each.value) is str]
            kept = [inline(editor.source, each) for each in given if each.value not in names]
            is_all_it_does = callee(call) == IN_LAYERS.name or ast.unparse(call.func).count(".") == 1
            if given and not kept and is_all_it_does:
                editor.remove_item(member, following)
            elif kept and len(kept) < len(given):
                editor.replace(editor.source.span(call), _in_layers(kept))


def _keeps_float(member: ast.expr) -> bool:
    return isinstance(member, ast.Call) and callee(member) == KEEP_FLOAT.name
