"""The variables that an edit adds for its configs, and where they go."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from itertools import takewhile

from qdqlint.fixes.aliases import respelled
from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.code import NONE, Code
from qdqlint.fixes.syntax import loops_around, own_statement, resolved, unused_name
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import block_of, stands_alone
from qdqlint.source.text import bound_names

_OUR_VARIABLE = re.compile(r"int\d_\w+|\w+_config(_\d+)?")
_LIBRARIES = ("torch", "torchao")


def names_a_format(value: ast.expr) -> bool:
    """Whether it is a variable such as `int5_g128`."""
    return isinstance(value, ast.Name) and bool(re.match(r"int\d_", value.id))


class Variables:
    """Gives each config a name, ahead of the statement that holds `use`, or of the loops around that."""

    def __init__(self, builder: EditBuilder, file: EditableFile, use: ast.expr, is_wanted: bool) -> None:
        self._builder, self._file, self._use = builder, file, use
        statement = own_statement(file.source, use)
        self._places = [statement, *loops_around(file.source, statement)] if statement else []
        """Innermost first."""
        self.can_add = is_wanted and statement is not None
        self._names: dict[str, str] = {}
        self._added: dict[str, int] = {}
        """Each new variable, with the index of its place."""
        self._earlier = self._earlier_variables()

    def _earlier_variables(self) -> dict[str, ast.Assign]:
        source, found = self._file.source, {}
        for each in (each for place in self._places for each in block_of(source, place)):
            match each:
                case ast.Assign([ast.Name(name) as target], value) if _OUR_VARIABLE.fullmatch(name):
                    if each.lineno < self._use.lineno and resolved(source, target) is value:
                        found[name] = each
        return found

    def name(self, code: Code, wanted: str) -> str:
        """The code itself where it gets no name."""
        spelled = respelled(code, self._file.source, self._use)
        value = ast.parse(spelled.text)
        meaning = ast.unparse(value)
        for name, statement in self._earlier.items():
            if ast.unparse(statement.value) == meaning:
                self._names[code.text] = name
        if code.text in self._names:
            return self._names[code.text]
        if code == NONE or not self.can_add:
            return self._builder.use(self._file, code, self._use)
        name = self._names[code.text] = unused_name(self._file.source, wanted, self._names.values())
        imports = {x.name or x.module.partition(".")[0] for x in spelled.needs if isinstance(x, Import)}
        loops = range(1, len(self._places))
        self._added[name] = len(list(takewhile(lambda loop: self._is_constant(value, loop, imports), loops)))
        self._builder.insert(self._file, self._places[self._added[name]], code.inside(f"{name} = "))
        return name

    def _is_constant(self, value: ast.AST, loop: int, imports: Collection[str]) -> bool:
        """Whether it is the same in every round: it uses only the library, and variables set once."""
        source, statement = self._file.source, self._places[loop]
        inside = {name for node in ast.walk(statement) for name in bound_names(node)}
        accessed = _accessed(value)

        def is_constant(name: ast.Name) -> bool:
            if name.id in self._added:
                return self._added[name.id] >= loop
            if name.id in inside:
                return False
            if name.id in imports or source.imported.get(name.id, "").partition(".")[0] in _LIBRARIES:
                return True
            made = resolved(source, name)
            return made is not name and name not in accessed and made.lineno < statement.lineno

        return all(is_constant(node) for node in ast.walk(value) if isinstance(node, ast.Name))

    def remove_unused(self, dropped: Collection[ast.expr]) -> None:
        """Those that an earlier fix added, and that only the `dropped` values read."""
        source = self._file.source
        for name, statement in self._earlier.items():
            reads = [each for each in source.nodes if isinstance(each, ast.Name) and each.id == name]
            reads.remove(statement.targets[0])  # type: ignore[arg-type]
            is_unused = reads and all(each in dropped for each in reads) and name not in self._names.values()
            if is_unused and statement.lineno > 1 and stands_alone(source, statement):
                self._file.remove(statement)


def _accessed(value: ast.AST) -> set[ast.expr]:
    """What is called or looked into, and so may give something else while its name stays."""
    nodes = list(ast.walk(value))
    called = {each.func for each in nodes if isinstance(each, ast.Call)}
    return called | {each.value for each in nodes if isinstance(each, ast.Attribute | ast.Subscript)}
