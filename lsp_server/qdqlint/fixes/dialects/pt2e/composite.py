"""The `ComposableQuantizer` whose first members take single layers away from the user's quantizer."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Collection, Sequence
from itertools import pairwise

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import NONE, ORIGINAL, Code, Definition
from qdqlint.fixes.dialects.insertion_point import InsertionPoint
from qdqlint.fixes.dialects.pt2e.configs import X86, XNNPACK
from qdqlint.fixes.name_lists import items_for, names_in
from qdqlint.report import Layer
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import block_of
from qdqlint.source.ranges import callee

_QUANTIZERS = "torchao.quantization.pt2e.quantizer"
_COMPOSABLE = Import(f"{_QUANTIZERS}.composable_quantizer", "ComposableQuantizer")

_IN_LAYERS = Definition(
    "in_layers",
    '''\
def in_layers(*names):
    """Selects these layers with their weights and fused ReLUs, which a rule by name misses."""

    def selects(node):
        op = node.name.rstrip("_0123456789")
        if op in ("relu", "hardtanh"):
            return selects(node.args[0])
        module = [("",), *node.meta.get("nn_module_stack", {}).values()][-1][0]
        return node.op == "get_attr" or module in names or f"{module}.{op}".lstrip(".") in names

    return selects''',
)

_KEEP_FLOAT = Definition(
    "KeepFloat",
    '''\
class KeepFloat(Quantizer):
    """Claims the selected nodes, so that the quantizers after it leave them in float."""

    def __init__(self, selects):
        self.selects = selects

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.op == "call_function" and self.selects(node):
                node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
        return model

    def validate(self, model):
        pass''',
    (Import(_QUANTIZERS, "Quantizer"), Import(_QUANTIZERS, "QuantizationAnnotation")),
)


def member_for(dialect: str, config: Code | None, layers: Sequence[Layer], quote: str) -> list[Code]:
    names = list(dict.fromkeys(layer.selector for layer in layers))
    if dialect == "x86" and all(layer.fqn == layer.module for layer in layers):
        start = "X86InductorQuantizer()\n.set_module_name_qconfig("
        needed = Import(X86, "X86InductorQuantizer")
        return [
            (config or NONE).inside(f"{start}{string_literal(name, quote)}, ", ")", needed) for name in names
        ]
    if config is None:
        return [Code(f"KeepFloat({_in_layers(names, quote)})", (_IN_LAYERS, _KEEP_FLOAT))]
    if dialect != "xnnpack":
        reason = f"your quantizer has no rule that qdqlint knows for {layers[0].fqn} alone"
        raise NotEditableError(reason, config.snippet)
    start, end = "XNNPACKQuantizer()\n.set_global(", f")\n.set_filter_function({_in_layers(names, quote)})"
    return [config.inside(start, end, Import(XNNPACK, "XNNPACKQuantizer"), _IN_LAYERS)]


def _in_layers(names: Sequence[str], quote: str) -> str:
    return f"in_layers({', '.join(items_for(names, quote))})"


def composite_of(members: Sequence[Code]) -> Code:
    joined = Code.join(",\n", members)
    lines = textwrap.indent(f"{joined.text},\n", "    ")
    return Code(f"ComposableQuantizer([\n{lines}])", (_COMPOSABLE, *joined.needs))


def existing_members(point: InsertionPoint) -> list[ast.expr]:
    """Of a composite at the point, or of one that an edit since the last run has put around or after it."""
    source = point.file.source
    nearby: list[ast.AST] = [point.expression, *list(source.ancestors(point.expression))[1:2]]
    if statement := point.statement:
        later = (each for each in block_of(source, statement) if each.lineno > statement.lineno)
        assignments = (each for each in later if isinstance(each, ast.Assign))
        nearby += [each.value for each in assignments if point.is_variable(each.targets[0])][:1]
    for node in nearby:
        match node:
            case ast.Call(args=[ast.List([_, *_] as members)]) if callee(node) == _COMPOSABLE.name:
                return members
    return []


def add_members(point: InsertionPoint, members: Sequence[Code], names: Collection[str]) -> None:
    """`names` are the layers of `members`, which lose whatever an earlier fix gave them."""
    # Every XNNPACKQuantizer claims all cats, whatever its filter says, so float must come first.
    floats = [each for each in members if each.text.startswith(_KEEP_FLOAT.name)]
    others = [each for each in members if each not in floats]
    if existing := existing_members(point):
        kept = [each for each in existing if isinstance(each, ast.Call) and callee(each) == _KEEP_FLOAT.name]
        first_other = next((each for each in existing if each not in kept), existing[-1])
        for group, following in ((floats, existing[0]), (others, first_other)):
            if group:
                point.file.add_items(following, list(map(point.use, group)))
        _remove_names(point.file, existing, names)
    elif point.variable:
        composite = composite_of([*floats, *others, Code(point.variable)])
        point.add_statement(composite.inside(f"{point.variable} = "))
    else:
        point.wrap(composite_of([*floats, *others, ORIGINAL]))


def _remove_names(file: EditableFile, members: Sequence[ast.expr], names: Collection[str]) -> None:
    for member, following in pairwise(members):
        calls = (node for node in ast.walk(member) if isinstance(node, ast.Call))
        for call in (each for each in calls if callee(each) in (_IN_LAYERS.name, "set_module_name_qconfig")):
            given = names_in(call.args if callee(call) == _IN_LAYERS.name else call.args[:1]) or []
            kept = [name for name in given if name not in names]
            is_all_it_does = callee(call) == _IN_LAYERS.name or ast.unparse(call.func).count(".") == 1
            if given and not kept and is_all_it_does:
                file.remove_item(member, following)
            elif kept and len(kept) < len(given):
                file.replace(file.source.span(call), _in_layers(kept, file.quote))
