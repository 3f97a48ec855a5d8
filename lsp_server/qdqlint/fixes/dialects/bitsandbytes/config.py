"""Edits a `BitsAndBytesConfig`, or the dict that stands for one."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from qdqlint.fixes.builder import or_paste
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.arguments import (
    Update,
    is_in_reach,
    literal_of,
    set_entries,
    update_arguments,
    update_value,
    users_call,
    written_entries,
)
from qdqlint.fixes.dialects.bitsandbytes.formats import code_of, new_format, updates_of
from qdqlint.fixes.dialects.bitsandbytes.skip_list import entries_for, spared_layers
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, is_call_of, resolved
from qdqlint.report import Layer
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile
from qdqlint.source.text import Span

_CONFIG = "BitsAndBytesConfig"
_SKIP = "llm_int8_skip_modules"
_OTHER_WIDTH = {"load_in_4bit": "load_in_8bit", "load_in_8bit": "load_in_4bit"}
_POSITIONS = {"load_in_8bit": 0, "load_in_4bit": 1, "llm_int8_threshold": 2, _SKIP: 3}
_CONFIG_DEFAULTS = {
    "llm_int8_threshold": "6.0",
    "bnb_4bit_use_double_quant": "False",
    "bnb_4bit_compute_dtype": "torch.float32",
}


class _Config:
    """Where the script gives the config its values: in the call, in a dict, or by assigning attributes."""

    def __init__(self, change: ConfigChange) -> None:
        self._change, found = change, change.builder.call(change.config.built, [_CONFIG])
        self._table = found and _table_in(change, *found)
        self.file, self.call = (
            found if found and self._table else users_call(change, change.config.built, _CONFIG)
        )
        self._elsewhere = written_entries(self._table) if self._table else _attributes(self.file, self.call)

    def given(self, parameter: Parameter) -> ast.expr | None:
        in_call = None if self._table else argument(self.call, parameter.position, parameter.keyword)
        return self._elsewhere.get(parameter.keyword, in_call)

    def is_in_the_call(self, parameter: Parameter) -> bool:
        return not self._table and parameter.keyword not in self._elsewhere

    def update(self, updates: Mapping[Parameter, Update]) -> None:
        change, file = self._change, self.file
        update_arguments(
            change, {x: updates[x] for x in filter(self.is_in_the_call, updates)}, (file, self.call)
        )
        added = {}
        for parameter, update in updates.items():
            if update and (value := self._elsewhere.get(parameter.keyword)):
                update_value(change, file, value, update)
            elif update and self._table:
                added[parameter.keyword] = change.builder.use(
                    file, literal_of(update, file.quote), self._table
                )
        if self._table:
            set_entries(file, self._table, added)


def _table_in(change: ConfigChange, file: EditableFile, call: ast.Call) -> ast.Dict | None:
    """The dict that is given in place of a config, or unpacked into one."""
    given = argument(call, None, "quantization_config")
    if is_call_of(file.source, call, _CONFIG) and not call.args and [x.arg for x in call.keywords] == [None]:
        given = call.keywords[0].value
    table = given and resolved(file.source, given)
    if not (isinstance(table, ast.Dict) and table.keys and all(table.keys)):
        return None
    return table if is_in_reach(file, table, call) and not change.is_exported(file, table) else None


def _attributes(file: EditableFile, call: ast.Call) -> dict[object, ast.expr]:
    """By attribute, the last value that the script assigns to the config which this call makes."""
    found: dict[object, ast.expr] = {}
    for node in sorted(file.source.nodes, key=lambda each: each.lineno):
        match node:
            case ast.Assign([ast.Attribute(owner, name)], value) if resolved(file.source, owner) is call:
                found[name] = value
    return found


def _parameter(keyword: str) -> Parameter:
    return Parameter(_CONFIG, _POSITIONS.get(keyword), keyword)


def edit_config(change: ConfigChange, floats: Sequence[Layer]) -> None:
    values, spared = new_format(change, change.conversion.layers), spared_layers(change)
    # A list of ours replaces the default one, and so has to repeat it.
    entries = entries_for(change, [*spared, *floats]) if floats else []
    to_paste = [code_of(value).inside(f"{keyword}=") for keyword, value in values.items()]
    listed = [each.pattern for each in change.conversion.overrides if each.excludes]
    to_paste += [literal_of([*entries, *listed]).inside(f"{_SKIP}=")] * bool(entries)
    with or_paste(lambda: Code.join(", ", to_paste)):
        config = _Config(change)
    file, given = config.file, config.given(_parameter(_SKIP))
    wanted = {_parameter(keyword): value for keyword, value in values.items()}
    updates = updates_of(wanted, _CONFIG_DEFAULTS, config.given, file.quote)
    for flag in values.keys() & _OTHER_WIDTH:
        other = _parameter(_OTHER_WIDTH[flag])
        if config.is_in_the_call(other):
            _switch_width(file, config.call, flag, updates)
        elif config.given(other):
            updates[other] = Code("False")
    if entries and spared and given and not isinstance(given, ast.Constant | ast.List):
        around = ("((", ") or [])") if isinstance(given, ast.IfExp) else ("(", " or [])")
        # It was None in this run.
        change.builder.wrap(file, given, literal_of(entries, file.quote, ORIGINAL.inside(*around)))
    else:
        updates[_parameter(_SKIP)] = entries
    config.update(updates)


def _switch_width(file: EditableFile, call: ast.Call, flag: str, updates: dict[Parameter, Update]) -> None:
    """Turns the other width's flag into this one, and drops the arguments that only 4 bits have."""
    wanted, other = _parameter(flag), _parameter(_OTHER_WIDTH[flag])
    written = next((each for each in call.keywords if each.arg == other.keyword), None)
    if written and not argument(call, wanted.position, flag):
        file.replace(file.source.span(written), f"{flag}=True")
        del updates[wanted]
    elif unpacks(call) or argument(call, other.position, other.keyword):
        updates[other] = Code("False")
    items: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    for before, item in pairwise(items) if flag == "load_in_8bit" else ():
        if isinstance(item, ast.keyword) and (item.arg or "").startswith("bnb_4bit_"):
            start, end = file.source.span(before).end, file.source.span(item).end
            if re.fullmatch(rf",\s*{item.arg}\b[^#]*", file.source.between(start, end)):
                file.replace(Span(start, end), "")
