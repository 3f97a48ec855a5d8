"""The text of `qdq_repairs.py`: the definitions of `qdqlint.repairs` that a script needs."""

from __future__ import annotations

import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from graphlib import TopologicalSorter
from pathlib import Path

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.repairing.definitions import TopLevel, short_digest, top_levels
from qdqlint.source.edits import Import
from qdqlint.source.imports import isort_key
from qdqlint.source.text import Source

MODULE = "qdq_repairs"
FILE = f"{MODULE}.py"
PACKAGE = "qdqlint.repairs"
_FOLDER = Path(__file__).parents[2] / "repairs"
"""Its files are read as text, since an import would load torch."""
_HEADER = '''\
"""Repairs that win back a quantized model's accuracy at no cost in size. They need torch alone.

qdqlint copied them from `qdqlint.repairs`. You may edit this file: a later fix updates only
the definitions that still match a digest at its end, and keeps what you have changed or added.
"""'''
_MARK = "# qdqlint digests: "
_DIGESTS = re.compile(rf"(?m)^[ \t]*{_MARK}([0-9a-f ]*)$")
_FUTURE = Import("__future__", "annotations")
_WIDTH = 100


@cache
def _library() -> tuple[TopLevel, ...]:
    """Each module comes after those that it imports."""
    paths = (path for path in sorted(_FOLDER.glob("*.py")) if path.stem != "__init__")
    modules = {f"{PACKAGE}.{x.stem}": top_levels(Source(x.read_text(encoding="utf-8"))) for x in paths}
    imported = {
        name: [x.module for each in parts for x in each.imports if x.module in modules]
        for name, parts in modules.items()
    }
    return tuple(each for name in TopologicalSorter(imported).static_order() for each in modules[name])


@lru_cache(maxsize=32)
def bundle(wanted: frozenset[str], present: str | None = None) -> str:
    """With all that the names in `wanted` reach. `present` is the file's text, if it exists."""
    old = _Copy(present)
    definitions = _reached(wanted, old)
    bound = {name for each in definitions if each in old.changed for name in each.names}
    imports = {x for each in definitions for x in _imports_of(each, old) if _bound_by(x) not in bound}
    digests = {each.digest for each in definitions if each not in old.changed}
    digests |= {short_digest(str(each)) for each in imports}
    if present is not None and digests == old.intact:
        return present
    # Where only the layout differs, it is the user's.
    as_laid_out = {each.digest: each.text for each in old.parts}
    text = "\n\n".join([old.header, str(_FUTURE), *_import_sections(imports)]).lstrip("\n")
    was_block = False
    for each in definitions:
        is_block = hasattr(each.statements[0], "body")
        text += "\n" * (3 if is_block or was_block else 2) + as_laid_out.get(each.digest, each.text)
        was_block = is_block
    marked = textwrap.fill(" ".join(sorted(digests)), _WIDTH, initial_indent=_MARK, subsequent_indent=_MARK)
    return f"{text}\n\n\n{marked or _MARK}\n".replace("\n", old.newline)


class _Copy:
    """The file as it is, told apart into what qdqlint wrote and what the user did."""

    def __init__(self, text: str | None) -> None:
        self.header, self.newline = _HEADER, "\n"
        self.parts: list[TopLevel] = []
        self.changed: list[TopLevel] = []
        self.intact: set[str] = set()
        """The digests of the rest."""
        if text is not None:
            self._read(Source(text))

    def _read(self, whole: Source) -> None:
        text, self.newline = "\n".join(whole.lines), whole.newline(1)
        if not (recorded := set(" ".join(_DIGESTS.findall(text)).split())):
            raise NotEditableError(f"there is a {FILE} that qdqlint did not write; rename it")
        if not (source := Source(_DIGESTS.sub("", text))).tree:
            raise NotEditableError(f"{FILE} cannot be read as Python")
        parts = top_levels(source)
        header_end = parts[0].lines.start if parts else len(source.lines) + 1
        if parts and parts[0].imports == [_FUTURE]:
            header_end = parts[0].statements[0].lineno
        self.header = "\n".join(source.lines[: header_end - 1]).rstrip()
        self.parts = [each for each in parts if each.imports != [_FUTURE]]
        for each in self.parts:
            is_plain_import = each.imports and not each.comments
            digests = {short_digest(str(x)) for x in each.imports} if is_plain_import else {each.digest}
            if digests <= recorded:
                self.intact |= digests
            else:
                self.changed.append(each)


def _reached(wanted: Collection[str], old: _Copy) -> list[TopLevel]:
    """A name that qdqlint no longer has keeps its old definition."""
    library = [each for each in _library() if not each.imports]
    choices = (*(each for each in old.parts if not each.imports), *library, *old.changed)
    by_name = {name: each for each in choices for name in each.names}
    reached, pending = set(), [*old.changed, *(by_name[name] for name in wanted if name in by_name)]
    while pending:
        if (found := pending.pop()) not in reached:
            reached.add(found)
            pending += [by_name[name] for name in found.uses if name in by_name]
    return [each for each in _in_order(library, old) if each in reached]


def _in_order(library: Sequence[TopLevel], old: _Copy) -> list[TopLevel]:
    """What the file has goes beside its namesake, or else stays behind what it follows."""
    ordered, position = list(library), 0
    for part in old.parts:
        if namesake := next((each for each in library if each.names & part.names), None):
            position = max(position, ordered.index(namesake) + 1)
        ordered.insert(position, part)
        position += 1
    return ordered


def _imports_of(definition: TopLevel, old: _Copy) -> Iterator[Import]:
    for part in (*_library(), *old.parts):
        if part.source is definition.source:
            needed = (each for each in part.imports if _bound_by(each) in definition.uses)
            yield from (each for each in needed if not each.module.startswith(PACKAGE))


def _bound_by(statement: Import) -> str:
    return (statement.name or statement.module).split()[-1].partition(".")[0]


def _import_sections(imports: Iterable[Import]) -> Iterator[str]:
    """As isort has them."""
    names: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for each in imports:
        renamed = each.name if each.name and " as " in each.name else ""
        names[bool(each.name), each.module, renamed].append(each.name or "")
    sections: dict[bool, list[str]] = {True: [], False: []}
    for (is_from, module, _), group in sorted(names.items()):
        group.sort(key=isort_key)
        line = str(Import(module, ", ".join(group) if is_from else None))
        if len(line) > _WIDTH:
            line = "\n".join([f"from {module} import (", *(f"    {name}," for name in group), ")"])
        sections[re.split(r"\W", module)[0] in sys.stdlib_module_names].append(line)
    return ("\n".join(lines) for lines in sections.values() if lines)
