"""Writes the calls of `fuse_modules` that put batch norms and ReLUs into their layers."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.qconfig import named
from qdqlint.fixes.name_lists import MOST_SPELLED_OUT, NAME, statements_for
from qdqlint.report import Layer
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FUSE_NORM
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import block_of

_Group = tuple[str, ...]
"""The names of the modules that become one."""


def take_fusions(change: ConfigChange) -> list[Layer]:
    """The layers to fuse. Fusing is no part of a qconfig, so its key is taken out of `change`."""

    def others(keys: Keys) -> Keys:
        return tuple(key for key in keys if key != FUSE_NORM)

    chosen = {layer.fqn for layer, keys in change.swaps if FUSE_NORM in keys}
    if FUSE_NORM in change.everywhere:
        chosen |= {layer.fqn for layer in change.conversion.takers(FUSE_NORM)}
    change.everywhere = others(change.everywhere)
    change.swaps = [(layer, others(keys)) for layer, keys in change.swaps if others(keys)]
    return [layer for layer in change.conversion.layers if layer.fqn in chosen]


def fusing_statements(
    change: ConfigChange, layers: Sequence[Layer], model: str, file: EditableFile | None
) -> list[Code]:
    """A loop for each kind of block that occurs often, and one call for all other layers."""
    quote = file.quote if file else '"'
    function = named("fuse_modules_qat" if change.config.dialect == "qat" else "fuse_modules")

    def call(module: str, groups: Iterable[_Group]) -> Code:
        lists = (f"[{', '.join(string_literal(name, quote) for name in group)}]" for group in groups)
        return function.inside("", f"({module}, [{', '.join(lists)}], inplace=True)")

    blocks = _by_block([(layer.module, *layer.fusible) for layer in layers])
    calls = {block: call(f"{model}.get_submodule({NAME})", groups) for block, groups in blocks.items()}
    counts = Counter(calls.values())
    repeated = {block: code for block, code in calls.items() if block and counts[code] > MOST_SPELLED_OUT}
    rest = [
        tuple(f"{block}.{name}".removeprefix(".") for name in group)
        for block, groups in blocks.items()
        if block not in repeated
        for group in groups
    ]
    # `fuse_modules` refuses a batch norm in training mode.
    mode = [Code(f"{model}.eval()")] if layers and change.config.needs_eval else []
    return [*mode, *[call(model, rest)] * bool(rest), *statements_for(file, repeated)]


def ahead_of_own_qconfigs(
    change: ConfigChange, layers: Sequence[Layer], file: EditableFile, prepare: ast.stmt
) -> ast.stmt | None:
    """The first statement beside `prepare` that gives one of them a qconfig, which fusing would lose."""
    own = (x for layer in layers if (x := change.override_of(layer)) and x.pattern == layer.module)
    lines = [at.line for each in own if (at := change.builder.moved(each.location)) and at.path == file.path]
    earlier = (each for each in block_of(file.source, prepare) if each.lineno < prepare.lineno)
    return next((x for x in earlier if any(x.lineno <= line <= (x.end_lineno or 0) for line in lines)), None)


def _by_block(groups: Iterable[_Group]) -> dict[str, list[_Group]]:
    """By the innermost module that holds a whole group, with names that start from there."""
    blocks = defaultdict(list)
    for group in groups:
        block = group[0].rpartition(".")[0]
        while block and not all(name.startswith(f"{block}.") for name in group):
            block = block.rpartition(".")[0]
        blocks[block].append(tuple(name.removeprefix(f"{block}.") for name in group))
    return blocks
