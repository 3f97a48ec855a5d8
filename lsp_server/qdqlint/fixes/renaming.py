"""Corrects the name or the pattern of an override, in Python or in YAML."""

from __future__ import annotations

import ast

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.dialects.data.python_data import python_literal
from qdqlint.fixes.dialects.data.yaml_data import YamlData
from qdqlint.rules.fix_types import RenamePattern
from qdqlint.source.ranges import keywords, yaml_scalars
from qdqlint.source.yaml_nodes import scalar


def rename_pattern(fix: RenamePattern, builder: EditBuilder) -> None:
    """The name may stand in the override itself, or once in a list or a dict that a loop goes over."""
    if not fix.location or _rename_in_yaml(fix, builder):
        return
    found = builder.call(fix.location)
    file = found[0] if found else builder.file(fix.location.path)
    source = file.source
    if fix.is_argument and (where := builder.moved(fix.location)):
        for span in keywords(source, where.line, fix.old)[:1]:
            file.replace(span, fix.new)
            return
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
