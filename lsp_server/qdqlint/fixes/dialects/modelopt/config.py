"""The config that a script gives to `quantize`, as text.

A stock config is one object for the whole process, so only a deep copy of it is ever changed.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import is_in_reach, users_call, written_entries
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, own_statement, resolved, scope_of, unused_name
from qdqlint.report import Location
from qdqlint.report.yaml_text import is_yaml
from qdqlint.source.edits import Import, string_literal
from qdqlint.source.layout import block_of
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

ALGORITHM = "algorithm"
_DISABLED = {"enable": False}


class Entry(NamedTuple):
    """One of `quant_cfg`. Without a `cfg` it disables its quantizers."""

    glob: str
    cfg: dict[str, Any] | None

    def text(self, quote: str, is_dict: bool = False) -> str:
        """`is_dict` is for the older form, which has the globs as keys."""
        if is_dict:
            return f"{_literal(self.glob, quote)}: {_literal(self.cfg or _DISABLED, quote)}"
        return _literal(
            {"quantizer_name": self.glob, **({"cfg": self.cfg} if self.cfg else _DISABLED)}, quote
        )


class Config:
    """Finds where the config can be changed so that no other call is."""

    def __init__(self, change: ConfigChange, is_dict: bool) -> None:
        self._builder, self._is_dict = change.builder, is_dict
        self._file, self._call = file, call = users_call(change, change.config.used, "quantize")
        if not (given := argument(call, 1, "config")):
            raise NotEditableError("the arguments of quantize are unpacked")
        made, uses = resolved(file.source, given), _other_uses(file.source, given)
        is_own = is_in_reach(file, made, given) and not change.is_exported(file, made)
        is_own &= all(isinstance(each, ast.Subscript) for each in uses)
        self._given, self._made = given, made if is_own else given
        self.is_edited = is_own and bool(uses)
        """Whether statements may have changed it since it was made."""
        match self._made:
            case ast.Call(args=[original]) as copying if callee(copying) == "deepcopy":
                self._original: ast.expr | None = original
            case _:
                self._original = None

    def switch_stock(self, old: str, new: str) -> bool:
        """Not where the script may have changed that object, or chosen an algorithm itself."""
        stock, source = self._original or self._made, self._file.source
        if (
            not isinstance(stock, ast.Attribute)
            or stock.attr != old
            or (self.is_edited and not self._original)
        ):
            return False
        mentions = sum(isinstance(each, ast.Attribute) and each.attr == old for each in source.nodes)
        if mentions > 1 or any(isinstance(x, ast.Constant) and x.value == ALGORITHM for x in source.nodes):
            return False
        self._file.replace(source.span(stock), f"{source.segment(stock.value)}.{new}")
        return True

    def add(self, entries: Sequence[Entry], algorithm: Any) -> None:
        file = self._file
        if algorithm and (written := self._last_written(ALGORITHM)):
            file.replace(file.source.span(written), _literal(algorithm, file.quote))
            algorithm = None
        written = self._last_written("quant_cfg")
        if isinstance(written, ast.List):  # It is laid out like the values of a dict.
            written = ast.copy_location(ast.Dict([], written.elts), written)
        if entries and isinstance(written, ast.Dict):
            file.add_last(written, *(each.text(file.quote, self._is_dict) for each in entries))
            entries = []
        if entries or algorithm:
            if statement := own_statement(file.source, self._call):
                self._add_statements(statement, entries, algorithm)
            else:
                self._extend_in_the_call(entries, algorithm)

    def _extend_in_the_call(self, entries: Sequence[Entry], algorithm: Any) -> None:
        """For a lambda or a comprehension, which has no room for a statement."""
        file, quote = self._file, self._file.quote
        if not isinstance(self._given, ast.Name | ast.Attribute):
            raise NotEditableError(f"line {self._call.lineno} is not a simple statement of its own")
        name = file.extract(self._given, "")
        items = [
            f"**{name}",
            *[f"{_literal(ALGORITHM, quote)}: {_literal(algorithm, quote)}"] * bool(algorithm),
        ]
        if entries:
            key, texts = (
                _literal("quant_cfg", quote),
                ", ".join(x.text(quote, self._is_dict) for x in entries),
            )
            items.append(
                f"{key}: "
                + (f"{{**{name}[{key}], {texts}}}" if self._is_dict else f"[*{name}[{key}], {texts}]")
            )
        file.insert(file.source.span(self._given).end, f"{{{', '.join(items)}}}")

    def _add_statements(self, statement: ast.stmt, entries: Sequence[Entry], algorithm: Any) -> None:
        file, name, lines = self._file, ast.unparse(self._given), []
        if not self._is_fresh_copy(statement):
            name = unused_name(file.source, "config")
            value = Code(file.extract(self._given, name))
            is_copy = self._original and self._made is self._given
            value = value if is_copy else value.inside("copy.deepcopy(", ")", Import("copy"))
            lines.append(value.inside(f"{name} = "))
        lines.append(statements(name, entries, algorithm, file.quote, self._is_dict))
        self._builder.insert(file, statement, Code.join("\n", lines))

    def _is_fresh_copy(self, statement: ast.stmt) -> bool:
        """Whether it is a variable that holds a new deep copy each time that the statement runs."""
        source = self._file.source
        if not self._original or self._made is self._given:
            return False
        loops = (each for each in source.ancestors(statement) if isinstance(each, ast.For | ast.While))
        is_near = scope_of(source, self._made) is scope_of(source, statement)
        return is_near and all(loop in source.ancestors(self._made) for loop in loops)

    def _last_written(self, key: str) -> ast.expr | None:
        """The expression that has the last word on a key of the config, if that is plain to see."""
        source, made, name = self._file.source, self._made, ast.unparse(self._given)
        if not self.is_edited:
            return (
                written_entries(made).get(key) if isinstance(made, ast.Dict) and all(made.keys[1:]) else None
            )
        if not self._original or not (statement := own_statement(source, self._call)):
            return None
        block = block_of(source, statement)
        for earlier in reversed(block[: block.index(statement)]):
            match earlier:
                case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                    if ast.unparse(target) == f"{name}[{key!r}]":
                        return value
                    if ast.unparse(target) in (f"{name}['algorithm']", f"{name}['quant_cfg']"):
                        continue
            if any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(earlier)):
                break
        return None


def _other_uses(source: Source, given: ast.expr) -> list[ast.AST | None]:
    """What reads a variable without printing it, and the parameters of its name."""
    name = ast.unparse(given)
    reads = (
        x for x in source.nodes if isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Load)
    )
    takers = [source.parent(each) for each in reads if each is not given]
    takers += [each for each in source.nodes if isinstance(each, ast.arg) and each.arg == name]
    return [
        each
        for each in takers
        if not (
            isinstance(each, ast.FormattedValue) or (isinstance(each, ast.Call) and callee(each) == "print")
        )
    ]


def rewrite_entry(change: ConfigChange, location: Location | None, entry: Entry) -> bool:
    """False unless the line spells out an entry with that glob, which no other script gets."""
    if not (place := change.builder.moved(location)) or is_yaml(place.path):
        return False
    file = change.builder.file(place.path)
    source = file.source
    globs = (x for x in source.nodes_on(place.line) if isinstance(x, ast.Constant) and x.value == entry.glob)
    table = next(map(source.parent, globs), None)
    if not isinstance(table, ast.Dict) or change.is_exported(file, table):
        return False
    written = written_entries(table)
    if value := written.get(entry.glob) or (entry.cfg and written.get("cfg")):
        file.replace(source.span(value), _literal(entry.cfg or _DISABLED, file.quote))
    elif written.keys() == {"quantizer_name", "cfg"}:
        file.replace(source.span(table), entry.text(file.quote))
    else:
        return False
    return True


def statements(name: str, entries: Sequence[Entry], algorithm: Any, quote: str, is_dict: bool) -> Code:
    """They change the config in the variable `name`."""
    lines = [f"{name}[{quote}{ALGORITHM}{quote}] = {_literal(algorithm, quote)}"] if algorithm else []
    if entries:
        opening, closing = ("|= {", "}") if is_dict else ("+= [", "]")
        items = (f"    {each.text(quote, is_dict)}," for each in entries)
        lines += [f"{name}[{quote}quant_cfg{quote}] {opening}", *items, closing]
    return Code("\n".join(lines))


def _literal(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k, quote)}: {_literal(v, quote)}" for k, v in value.items()) + "}"
    return string_literal(value, quote) if isinstance(value, str) else repr(value)
