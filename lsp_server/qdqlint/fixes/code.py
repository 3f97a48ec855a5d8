"""Python code to write into the user's file, with the imports and definitions that it needs there."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from qdqlint.source.edits import Import
from qdqlint.source.imports import merged_imports


@dataclass(frozen=True)
class Definition:
    """A function or a class that an edit adds to the user's file, which must run without qdqlint."""

    name: str
    code: str
    imports: tuple[Import, ...] = ()


@dataclass(frozen=True)
class UserFunction:
    """A function of the user's. How it is imported depends on the file that gets the code."""

    file: Path
    name: str
    usage: str
    """The code to paste where it cannot be imported."""


Need = Import | Definition | UserFunction


@dataclass(frozen=True)
class Code:
    """An expression or some statements, with what they need at the top of their file."""

    text: str
    needs: tuple[Need, ...] = ()

    @staticmethod
    def imported(module: str, name: str) -> Code:
        return Code(name, (Import(module, name),))

    @staticmethod
    def join(separator: str, parts: Iterable[Code]) -> Code:
        parts = list(parts)
        needs = (need for part in parts for need in part.needs)
        return Code(separator.join(part.text for part in parts), tuple(needs))

    def inside(self, before: str, after: str = "", *needs: Need) -> Code:
        return Code(f"{before}{self.text}{after}", (*self.needs, *needs))

    @property
    def snippet(self) -> str:
        """With its imports and definitions, for the user to paste."""
        definitions, imports = split_needs(self.needs)
        imports |= {
            Import(each.file.stem, each.name) for each in self.needs if isinstance(each, UserFunction)
        }
        parts = [
            "\n".join(map(str, merged_imports(imports))),
            *(each.code for each in definitions),
            self.text,
        ]
        return "\n\n".join(filter(None, parts))


NONE = Code("None")
ORIGINAL = Code("\0")
"""Stands for the user's own expression, in code that is given to `EditBuilder.wrap`."""


def split_needs(needs: Collection[Need]) -> tuple[list[Definition], set[Import]]:
    definitions = list(dict.fromkeys(each for each in needs if isinstance(each, Definition)))
    imports = {each for each in needs if isinstance(each, Import)}
    return definitions, imports.union(*(each.imports for each in definitions))
