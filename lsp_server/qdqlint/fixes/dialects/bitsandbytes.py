"""Edits a `BitsAndBytesConfig`, or the calls that build bitsandbytes' layers."""

from __future__ import annotations

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from qdqlint.fixes.builder import FoundCall, NotEditableError, or_paste
from qdqlint.fixes.code import ORIGINAL, Code
from qdqlint.fixes.dialects.arguments import Update, literal_of, update_arguments, users_call
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.name_lists import MOST_SPELLED_OUT
from qdqlint.fixes.patterns import patterns_of
from qdqlint.fixes.syntax import argument, is_call_of, scope_of, unpacks
from qdqlint.report import Conversion, Layer, Location
from qdqlint.report.layer import FLOAT
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import inline
from qdqlint.source.text import Span

_CONFIG = "BitsAndBytesConfig"
_SKIP, _QUANT_TYPE = "llm_int8_skip_modules", "bnb_4bit_quant_type"
_OTHER_WIDTH = {"load_in_4bit": "load_in_8bit", "load_in_8bit": "load_in_4bit"}
_POSITIONS = {"load_in_8bit": 0, "load_in_4bit": 1, "llm_int8_threshold": 2, _SKIP: 3}
_CONFIG_DEFAULTS = {
    "llm_int8_threshold": "6.0",
    "bnb_4bit_use_double_quant": "False",
    "bnb_4bit_compute_dtype": "torch.float32",
}
_IN_LAYERS = {
    _QUANT_TYPE: "quant_type",
    "bnb_4bit_use_double_quant": "compress_statistics",
    "bnb_4bit_compute_dtype": "compute_dtype",
    "llm_int8_threshold": "threshold",
}
_PARAMETERS = {
    "Linear4bit": {"compute_dtype": 3, "compress_statistics": 4, "quant_type": 5},
    "LinearFP4": {"compute_dtype": 3, "compress_statistics": 4},
    "LinearNF4": {"compute_dtype": 3, "compress_statistics": 4},
    "Linear8bitLt": {"threshold": 4},
    "Params4bit": {"compress_statistics": 4, "quant_type": 5},
    "Int8Params": {},
}
"""The positions of those that we set."""
_LAYER_DEFAULTS = {"compress_statistics": "True"}


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return True


def write(change: ConfigChange) -> None:
    if other := next((layer for layer, keys in change.swaps if FLOAT not in keys), None):
        raise NotEditableError(f"bitsandbytes has one format for all layers, and none for {other.fqn} alone")
    floats = [layer for layer, _ in change.swaps]
    if change.config.dialect == "transformers":
        _edit_config(change, floats)
    else:
        _edit_layers(change, floats)


def _new_format(change: ConfigChange, layers: Sequence[Layer]) -> dict[str, ast.expr]:
    """The arguments of a config that give these layers the new default."""
    candidates = (layer.candidate(key) for key in change.everywhere[-1:] for layer in layers)
    call = ast.parse(f"f({next((each.spelling for each in candidates if each), '')})")
    return {each.arg: each.value for each in ast.walk(call) if isinstance(each, ast.keyword) and each.arg}


def _code(value: ast.expr, quote: str = '"') -> Code:
    if isinstance(value, ast.Constant):
        return Code(string_literal(value.value, quote) if isinstance(value.value, str) else repr(value.value))
    return Code(ast.unparse(value), (Import("torch"),))


def _updates(
    found: FoundCall, values: Mapping[Parameter, ast.expr], defaults: Mapping[str, str]
) -> dict[Parameter, Update]:
    """Without what the call has by default."""
    file, call = found
    return {
        each: _code(value, file.quote)
        for each, value in values.items()
        if ast.unparse(value) != defaults.get(each.keyword) or argument(call, each.position, each.keyword)
    }


def _of_config(keyword: str) -> Parameter:
    return Parameter(_CONFIG, _POSITIONS.get(keyword), keyword)


def _edit_config(change: ConfigChange, floats: Sequence[Layer]) -> None:
    values, spared = _new_format(change, change.conversion.layers), _spared(change)
    # A list of ours replaces the default one, and so has to repeat it.
    entries = _entries(change, [*spared, *floats]) if floats else []
    to_paste = [_code(value).inside(f"{keyword}=") for keyword, value in values.items()]
    to_paste += [literal_of(entries).inside(f"{_SKIP}=")] * bool(entries)
    with or_paste(lambda: Code.join(", ", to_paste)):
        found = file, call = users_call(change, change.config.built, _CONFIG)
    updates = _updates(found, {_of_config(key): value for key, value in values.items()}, _CONFIG_DEFAULTS)
    for flag in values.keys() & _OTHER_WIDTH:
        _switch_width(file, call, flag, updates)
    given = argument(call, _POSITIONS[_SKIP], _SKIP)
    if entries and spared and given and not isinstance(given, ast.Constant | ast.List):
        rest = (
            ORIGINAL.inside("((", ") or [])")
            if isinstance(given, ast.IfExp)
            else ORIGINAL.inside("(", " or [])")
        )
        change.builder.wrap(file, given, literal_of(entries, file.quote, rest))  # It was None in this run.
    else:
        updates[_of_config(_SKIP)] = entries
    update_arguments(change, updates, found)


def _switch_width(file: EditableFile, call: ast.Call, flag: str, updates: dict[Parameter, Update]) -> None:
    """Turns the other width's flag into this one, and drops the arguments that only 4 bits have."""
    wanted, other = _of_config(flag), _of_config(_OTHER_WIDTH[flag])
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


def _spared(change: ConfigChange) -> list[Layer]:
    """The layers of the default skip list, if that is in force."""
    floats = (each for each in change.conversion.layers if not (each.quantized or each.left_in_float))
    followers = (each for each in floats if (found := change.override_of(each)) and found.scope == "global")
    return [each for each in followers if not each.quantized_unasked]


def _entries(change: ConfigChange, layers: Sequence[Layer]) -> list[str]:
    """The fewest plain entries that skip these layers, and no other that is quantized."""
    prefix = next((f"{x.prefix}." for x in change.conversion.overrides if x.scope == "global"), ".")

    def as_loaded(layer: Layer) -> str:
        return layer.module.removeprefix(prefix).removesuffix(".base_layer")  # An adapter of peft's.

    names = list(map(as_loaded, layers))
    others = {as_loaded(each) for each in change.conversion.layers if each.quantized} - set(names)
    by_ending = defaultdict(list)
    for name in names:
        by_ending[next((x for x in _endings(name) if not _skips_any(x, others)), None)].append(name)
    endings = tuple(ending for ending, group in by_ending.items() if ending and len(group) > 1)
    entries = []
    for pattern in patterns_of(name for name in names if not name.endswith(endings)):
        # A name also selects those that end in it, and a regex does not.
        is_long = len(pattern.names) > MOST_SPELLED_OUT
        texts = [pattern.regex.replace(r"\.", ".")] if is_long else pattern.names
        entries += [text + "$" * _skips_any(text, others) for text in texts]
    return [*entries, *endings]


def _endings(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit())


def _skips_any(entry: str, names: Collection[str]) -> bool:
    return any(name.endswith(entry) or re.match(rf"(?:{entry})(\.|$)", name) for name in names)


def _edit_layers(change: ConfigChange, floats: Sequence[Layer]) -> None:
    by_line: dict[Location | None, list[Layer]] = defaultdict(list)
    for layer in (each for each in change.conversion.layers if each.quantized):
        by_line[layer.definition].append(layer)
    weights_seen: set[ast.Call] = set()
    for line, layers in by_line.items():
        staying = [layer for layer in layers if layer not in floats]
        if not staying:
            _make_float(change, line)
        elif len(staying) < len(layers):
            raise NotEditableError(f"the line that builds it also builds {staying[0].fqn}")
        elif values := {_IN_LAYERS[key]: value for key, value in _new_format(change, layers).items()}:
            with or_paste(lambda: Code.join(", ", (_code(x).inside(f"{key}=") for key, x in values.items()))):
                name, (file, call) = _constructor(change, line)
            _set_format(change, name, (file, call), values)
            for name, weight in _weights_beside(file, call):
                if weight not in weights_seen:
                    weights_seen.add(weight)
                    _set_format(change, name, (file, weight), values)


def _constructor(change: ConfigChange, line: Location | None) -> tuple[str, FoundCall]:
    for name in _PARAMETERS:
        with contextlib.suppress(NotEditableError):
            return name, users_call(change, line, name)
    raise NotEditableError("no line of yours builds the layer from one of bitsandbytes' own classes")


def _weights_beside(file: EditableFile, constructor: ast.Call) -> list[tuple[str, ast.Call]]:
    """A script that gives a layer a weight of its own making sets the format there."""
    calls = [x for x in ast.walk(scope_of(file.source, constructor)) if isinstance(x, ast.Call)]
    return [
        (name, x) for x in calls for name in ("Params4bit", "Int8Params") if is_call_of(file.source, x, name)
    ]


def _set_format(change: ConfigChange, name: str, found: FoundCall, values: Mapping[str, ast.expr]) -> None:
    (file, call), known = found, _PARAMETERS[name]
    if name == "LinearFP4" and "quant_type" in values:
        renamed = Code.imported("bitsandbytes.nn", "LinearNF4")
        if isinstance(call.func, ast.Attribute):
            renamed = Code(f"{inline(file.source, call.func.value)}.LinearNF4")
        change.builder.wrap(file, call.func, renamed)
    own = {Parameter(name, known[key], key): value for key, value in values.items() if key in known}
    update_arguments(change, _updates(found, own, _LAYER_DEFAULTS), found)


def _make_float(change: ConfigChange, line: Location | None) -> None:
    _, (file, call) = _constructor(change, line)
    sizes = [argument(call, 0, "input_features"), argument(call, 1, "output_features")]
    if unpacks(call) or _weights_beside(file, call):
        raise NotEditableError("the layer's arguments or its weight are made elsewhere")
    arguments = [inline(file.source, each) for each in sizes if each]
    if bias := argument(call, 2, "bias"):
        arguments.append(f"bias={inline(file.source, bias)}")
    linear = Code("torch.nn.Linear", (Import("torch"),))
    if "nn" in file.source.top_level_names and re.search(
        r"from torch import .*\bnn\b|torch\.nn as nn", file.source.text
    ):
        linear = Code("nn.Linear")
    change.builder.wrap(file, call, linear.inside("", f"({', '.join(arguments)})"))
