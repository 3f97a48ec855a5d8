"""The dict of an `FqnToConfig`: its keys, which of them wins a layer, and names for its values."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from qdqlint.fixes.aliases import respelled
from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.code import NONE, Code
from qdqlint.fixes.dialects.arguments import is_in_reach
from qdqlint.fixes.patterns import patterns_of
from qdqlint.fixes.syntax import argument, own_statement, resolved, unused_name
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import block_of, stands_alone
from qdqlint.source.ranges import callee

DEFAULT = "_default"
_REGEX = "re:"
_OUR_VARIABLE = re.compile(r"int\d_\w+|\w+_config(_\d+)?")


@dataclass(frozen=True)
class Selector:
    """Makes and reads the keys for one call. A name is a module's, or a parameter's for transformers."""

    names: Collection[str]
    """All that the model has."""
    is_loading: bool

    def keys(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Each with the names that it selects."""
        found = ((each, each.names) for each in patterns_of(names, self.names))
        return {_REGEX + each.regex if own[1:] else exact_key(own[0]): own for each, own in found}

    def winner(self, keys: Collection[str], name: str) -> str | None:
        """The key, other than the default, whose config the layer gets."""
        module = name.removesuffix(".weight")
        weight = f"{module}.weight"
        exact = [key for key in (weight, module) if key in keys and key != DEFAULT]
        regexes = [key for key in keys if _matches(key, weight) or _matches(key, module)]
        return next(iter(exact or sorted(regexes, key=lambda key: not self.beats_regexes(key, name))), None)

    def beats_regexes(self, key: str, name: str) -> bool:
        """`quantize_` tries those for parameters first. For transformers only their order counts."""
        return not is_regex(key) or (not self.is_loading and _matches(key, f"{name}.weight"))


def is_regex(key: str) -> bool:
    return key.startswith(_REGEX)


def _matches(key: str, name: str) -> bool:
    return is_regex(key) and bool(re.fullmatch(key.removeprefix(_REGEX), name))


def exact_key(name: str) -> str:
    """`FqnToConfig` would take some names for a pattern, or for the default."""
    return _REGEX + re.escape(name) if is_regex(name) or name == DEFAULT else name


def key_literal(key: str, quote: str) -> str:
    is_plain = key.isascii() and key.isprintable() and quote not in key and not key.endswith("\\")
    return f"r{quote}{key}{quote}" if is_regex(key) and is_plain else string_literal(key, quote)


def written_table(file: EditableFile, given: ast.expr) -> ast.Dict | None:
    """The dict that the config is made of, if the file writes it out."""
    made = resolved(file.source, given)
    if not isinstance(made, ast.Call) or not callee(made).endswith("FqnToConfig"):
        return None
    table = argument(made, 0, "fqn_to_config", "module_fqn_to_config")
    table = table and resolved(file.source, table)
    if isinstance(table, ast.Call) and callee(table) == "OrderedDict":
        table = argument(table, 0)
    return table if isinstance(table, ast.Dict) and table.values and is_in_reach(file, table, given) else None


def names_a_format(value: ast.expr) -> bool:
    """Whether it is a variable such as `int5_g128`."""
    return isinstance(value, ast.Name) and bool(re.match(r"int\d_", value.id))


class Variables:
    """Gives each config a name, ahead of the statement that holds `use`."""

    def __init__(self, builder: EditBuilder, file: EditableFile, use: ast.expr, is_wanted: bool) -> None:
        self._builder, self._file, self._use = builder, file, use
        self._statement = own_statement(file.source, use)
        self.can_add = is_wanted and self._statement is not None
        self._names: dict[str, str] = {}
        self._earlier = self._earlier_variables()

    def _earlier_variables(self) -> dict[str, ast.Assign]:
        source, found = self._file.source, {}
        for each in block_of(source, self._statement) if self._statement else ():
            match each:
                case ast.Assign([ast.Name(name) as target], value) if _OUR_VARIABLE.fullmatch(name):
                    if each.lineno < self._use.lineno and resolved(source, target) is value:
                        found[name] = each
        return found

    def name(self, code: Code, wanted: str) -> str:
        """The code itself where it gets no name."""
        meaning = ast.unparse(ast.parse(respelled(code, self._file.source, self._use).text))
        for name, statement in self._earlier.items():
            if ast.unparse(statement.value) == meaning:
                self._names[code.text] = name
        if code.text in self._names:
            return self._names[code.text]
        if code == NONE or not (self.can_add and self._statement):
            return self._builder.use(self._file, code, self._use)
        name = self._names[code.text] = unused_name(self._file.source, wanted, self._names.values())
        self._builder.insert(self._file, self._statement, code.inside(f"{name} = "))
        return name

    def remove_unused(self, dropped: Collection[ast.expr]) -> None:
        """Those that an earlier fix added, and that only the `dropped` values read."""
        source = self._file.source
        for name, statement in self._earlier.items():
            reads = [each for each in source.nodes if isinstance(each, ast.Name) and each.id == name]
            reads.remove(statement.targets[0])  # type: ignore[arg-type]
            is_unused = reads and all(each in dropped for each in reads) and name not in self._names.values()
            if is_unused and statement.lineno > 1 and stands_alone(source, statement):
                self._file.remove(statement)
