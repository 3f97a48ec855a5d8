"""The `ComposableQuantizer` whose first members take single layers away from the user's quantizer."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Collection, Sequence

from qdqlint.fixes.place import Place
from qdqlint.fixes.pt2e.configs import X86, XNNPACK
from qdqlint.fixes.pt2e.definitions import COMPOSABLE, IN_LAYERS, KEEP_FLOAT
from qdqlint.fixes.workspace import Code, NotEditableError, Workspace
from qdqlint.report import Layer
from qdqlint.source.edits import Import, string_literal
from qdqlint.source.layout import block_of, inline
from qdqlint.source.ranges import callee

_WIDTH = 80


def selector_of(layer: Layer) -> str:
    """The name by which `in_layers` finds the layer."""
    return (
        layer.fqn
        if layer.fqn == layer.module
        else f"{layer.module}.{layer.op.rstrip('0123456789')}".lstrip(".")
    )


def member_for(dialect: str, config: Code | None, layers: Sequence[Layer], quote: str) -> list[Code]:
    names = list(dict.fromkeys(string_literal(selector_of(layer), quote) for layer in layers))
    if dialect == "x86" and all(layer.fqn == layer.module for layer in layers):
        rules = (
            (config or Code("None")).inside(
                f"X86InductorQuantizer()\n.set_module_name_qconfig({name}, ",
                ")",
                Import(X86, "X86InductorQuantizer"),
            )
            for name in names
        )
        return list(rules)
    if config is None:
        return [Code(f"KeepFloat({_in_layers(names)})", (IN_LAYERS, KEEP_FLOAT))]
    if dialect != "xnnpack":
        raise NotEditableError(
            f"your quantizer has no rule that qdqlint knows for {layers[0].fqn} alone", config.snippet
        )
    filtered = f")\n.set_filter_function({_in_layers(names)})"
    return [
        config.inside(
            "XNNPACKQuantizer()\n.set_global(", filtered, Import(XNNPACK, "XNNPACKQuantizer"), IN_LAYERS
        )
    ]


def _in_layers(names: Sequence[str]) -> str:
    if sum(map(len, names)) <= _WIDTH or len(names) == 1:
        return f"in_layers({', '.join(names)})"
    return "in_layers(\n" + "".join(f"    {name},\n" for name in names) + ")"


class Composite:
    def __init__(self, place: Place, workspace: Workspace) -> None:
        self._place = place
        self._workspace = workspace
        self._members = self._existing_members()

    @property
    def exists(self) -> bool:
        return bool(self._members)

    def _existing_members(self) -> list[ast.expr]:
        """Of the place itself, or of what an edit since the last run has put around or after it."""
        place, source = self._place, self._place.editor.source
        nearby: list[ast.AST] = [place.expression, *list(source.ancestors(place.expression))[1:2]]
        if place.statement:
            block = block_of(source, place.statement)
            later = (
                each
                for each in block
                if each.lineno > place.statement.lineno and isinstance(each, ast.Assign)
            )
            nearby += [each.value for each in later if place.is_variable(each.targets[0])][:1]
        for node in nearby:
            match node:
                case ast.Call(args=[ast.List([_, *_] as members)]) if callee(node) == COMPOSABLE.name:
                    return members
        return []

    @staticmethod
    def around(rest: str, members: Sequence[Code]) -> Code:
        lines = textwrap.indent(
            "".join(f"{text},\n" for text in (*(each.text for each in members), rest)), "    "
        )
        return Code(
            f"ComposableQuantizer([\n{lines}])",
            (COMPOSABLE, *(need for each in members for need in each.needs)),
        )

    def write(self, members: Sequence[Code], names: Collection[str]) -> None:
        """`names` are the layers of `members`, which lose whatever an earlier swap gave them."""
        place, editor = self._place, self._place.editor
        # Every XNNPACKQuantizer claims all cats, whatever its filter says, so float must come first.
        floats = [each for each in members if each.text.startswith(KEEP_FLOAT.name)]
        others = [each for each in members if each not in floats]
        if self._members:
            first_other = next((each for each in self._members if not _keeps_float(each)), self._members[-1])
            for group, anchor in ((floats, self._members[0]), (others, first_other)):
                if group:
                    editor.add_items(
                        anchor, [self._workspace.use(editor, each, place.start) for each in group]
                    )
            self._release(names)
        elif place.statement:
            code = self.around(place.variable or "", floats + others)
            editor.add_after(
                place.statement, f"{place.variable} = {self._workspace.use(editor, code, place.start)}"
            )
        else:
            before, _, after = self._workspace.use(
                editor, self.around("\0", floats + others), place.start
            ).partition("\0")
            editor.surround(place.expression, before, after)

    def _release(self, names: Collection[str]) -> None:
        editor = self._place.editor
        for member, following in zip(self._members, self._members[1:], strict=False):
            calls = (node for node in ast.walk(member) if isinstance(node, ast.Call))
            for call in (
                each for each in calls if callee(each) in (IN_LAYERS.name, "set_module_name_qconfig")
            ):
                given = [
                    each
                    for each in call.args
                    if isinstance(each, ast.Constant) and isinstance(each.value, str)
                ]
                kept = [inline(editor.source, each) for each in given if each.value not in names]
                is_all_it_does = callee(call) == IN_LAYERS.name or ast.unparse(call.func).count(".") == 1
                if given and not kept and is_all_it_does:
                    editor.remove_item(member, following)
                elif kept and len(kept) < len(given):
                    editor.replace(editor.source.span(call), _in_layers(kept))


def _keeps_float(member: ast.expr) -> bool:
    return isinstance(member, ast.Call) and callee(member) == KEEP_FLOAT.name
