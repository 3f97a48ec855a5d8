"""Adds imports beside those of the same package."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import block_of, stands_alone


def add_imports(file: EditableFile, imports: Iterable[Import], above: ast.stmt) -> None:
    block = block_of(file.source, above)
    earlier, bound = block[: block.index(above)], file.source.top_level_names
    missing = {each for each in imports if bound.get(each.name or each.module) not in earlier}
    statements = (node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom))
    present = [node for node in statements if stands_alone(file.source, node)]
    # First, since a name and a new line may both go at the end of one import.
    merged = merged_imports(missing)
    lines = [x for x in merged if not (x.name and _extend(file, present, x.module, x.name.split(", ")))]
    last_standard = next((each for each in reversed(lines) if _is_standard(each.module)), None)
    for each in lines:
        _add_line(file, present, each, above, is_last_standard=each is last_standard)


def merged_imports(imports: Collection[Import]) -> list[Import]:
    """One for all the names of a module, in isort's order."""
    by_module: dict[str, list[str]] = {}
    for each in imports:
        if each.name:
            by_module.setdefault(each.module, []).append(each.name)
    merged = [Import(module, ", ".join(sorted(names, key=isort_key))) for module, names in by_module.items()]
    merged += (each for each in imports if not each.name)
    return sorted(merged, key=lambda each: (not _is_standard(each.module), bool(each.name), each.module))


def _add_line(
    file: EditableFile,
    present: Sequence[ast.Import | ast.ImportFrom],
    new: Import,
    above: ast.stmt,
    is_last_standard: bool,
) -> None:
    is_standard, package = _is_standard(new.module), new.module.partition(".")[0]
    section = [node for node in present if _is_standard(_module_of(node)) == is_standard]
    siblings = [node for node in section if _module_of(node).partition(".")[0] == package]
    related, key = siblings or section, (bool(new.name), new.module)
    smaller = [node for node in related if (isinstance(node, ast.ImportFrom), _module_of(node)) <= key]
    future = [node for node in present if _module_of(node) == "__future__"]
    if smaller or (future and not related[1:]) or (present and not (is_standard or siblings)):
        file.add_after((smaller or related or present)[-1], str(new))
    else:
        following = next((node for node in related or present if node not in future), above)
        ends_a_new_section = is_last_standard and bool(present) and not section
        file.add_before(following, str(new) + "\n" * ends_a_new_section)


def _extend(file: EditableFile, present: Sequence[ast.stmt], module: str, names: Sequence[str]) -> bool:
    """Adds the names to an import from that module. False if there is none."""
    for node in present:
        if isinstance(node, ast.ImportFrom) and (node.module, node.level) == (module, 0):
            if node.names[0].name != "*":
                _add_names(file, node, names)
            return True
    return False


def _add_names(file: EditableFile, node: ast.ImportFrom, names: Sequence[str]) -> None:
    def successor(name: str) -> ast.alias | None:
        return next((each for each in node.names if isort_key(each.name) > isort_key(name)), None)

    last = node.names[-1]
    gap = "\n" if last.lineno > node.lineno and file.source.segment(node)[-1] == ")" else " "
    for following, group in groupby(names, successor):
        if following:
            file.add_items(following, list(group))
        else:
            file.insert(file.source.span(last).end, "".join(f",{gap}{name}" for name in group))


def isort_key(name: str) -> tuple[bool, bool, str]:
    """Constants, then classes, then functions."""
    return not name.isupper() or len(name) == 1, name[:1].islower(), name.lower()


def _module_of(node: ast.Import | ast.ImportFrom) -> str:
    return node.names[0].name if isinstance(node, ast.Import) else node.module or ""


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
