"""Moves a line that sets a config ahead of the `prepare` call that should have read it."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.statements import move_call
from qdqlint.fixes.syntax import argument, model_name, own_statement
from qdqlint.rules.fix_types import MoveCall, MoveConfig
from qdqlint.source.edits import EditableFile
from qdqlint.source.layout import block_of, inline
from qdqlint.source.text import bound_names


def move_config(fix: MoveConfig, builder: EditBuilder) -> None:
    found, at = builder.call(fix.target, ("prepare", "prepare_qat")), builder.moved(fix.location)
    if found and at and at.path == found[0].path:
        file, call = found
        late = next((each for each in file.source.nodes_on(at.line) if isinstance(each, ast.Assign)), None)
        preparing, model = own_statement(file.source, call), model_name(argument(call, 0, "model"))
        if late and model and isinstance(preparing, ast.Assign):
            prepared = ast.unparse(preparing.targets[0])
            places = (each for each in ast.walk(late) if isinstance(each, ast.Name | ast.Attribute))
            uses = [each for each in places if ast.unparse(each) == prepared]
            if uses and prepared != ast.unparse(model):
                _move_renamed(file, late, preparing, uses, inline(file.source, model))
                return
    move_call(MoveCall(fix.conversion_index, fix.title, fix.location, fix.target), builder)


def _move_renamed(
    file: EditableFile, late: ast.stmt, preparing: ast.stmt, uses: list[ast.Name | ast.Attribute], model: str
) -> None:
    """`uses` name the prepared model, which does not exist yet where the statement goes."""
    source = file.source
    start, text = source.offset(source.span(late).start), source.segment(late)
    for span in sorted(map(source.span, uses), reverse=True):
        text = text[: source.offset(span.start) - start] + model + text[source.offset(span.end) - start :]
    first, *rest = text.splitlines()
    text = "\n".join([first, *(line.removeprefix(source.indent(late.lineno)) for line in rest)])

    block = block_of(source, late)
    if preparing not in block or not own_statement(source, late):
        raise NotEditableError(f"line {late.lineno} would have to leave its block", text)
    if block.index(late) < block.index(preparing):
        return
    crossed = block[block.index(preparing) : block.index(late)]
    bound = {name for statement in crossed for node in ast.walk(statement) for name in bound_names(node)}
    read = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    if needed := read & bound:
        raise NotEditableError(
            f"line {late.lineno} needs `{min(needed)}`, which is set after `prepare`", text
        )
    file.add_before(preparing, text)
    file.remove(late)
