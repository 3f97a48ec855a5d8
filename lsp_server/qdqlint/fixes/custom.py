"""How a qconfig from the `candidates` setting is named in the user's code."""

from __future__ import annotations

from keyword import iskeyword
from pathlib import Path

from qdqlint.fixes.workspace import Code, NotEditableError
from qdqlint.report.layer import CUSTOM
from qdqlint.source.edits import Import, string_literal


def custom_config(key: str, candidates: str | None, path: str) -> Code:
    file, _, function = (candidates or "").rpartition(":")
    lookup = f"{function}()[{string_literal(key.removeprefix(CUSTOM))}]"
    home, here = Path(file).resolve(), Path(path)
    if home == here:
        return Code(lookup)
    parts = home.relative_to(here.parent).with_suffix("").parts if home.is_relative_to(here.parent) else ()
    if not parts or not all(part.isidentifier() and not iskeyword(part) for part in parts):
        raise NotEditableError(f"{home.name} cannot be imported from {here.name}", lookup)
    return Code(lookup, (Import(".".join(parts), function),))
