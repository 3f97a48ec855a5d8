"""Edits the calls that build bitsandbytes' layers."""

from __future__ import annotations

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from qdqlint.fixes.builder import FoundCall, NotEditableError, or_paste
from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import update_arguments, users_call
from qdqlint.fixes.dialects.bitsandbytes.formats import code_of, new_format, updates_of
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, is_call_of, scope_of
from qdqlint.report import Layer, Location
from qdqlint.rules.fix_types import Parameter
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import inline

_IN_LAYERS = {
    "bnb_4bit_quant_type": "quant_type",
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


def edit_layers(change: ConfigChange, floats: Sequence[Layer]) -> None:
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
        elif values := {_IN_LAYERS[key]: value for key, value in new_format(change, layers).items()}:
            with or_paste(
                lambda: Code.join(", ", (code_of(x).inside(f"{key}=") for key, x in values.items()))
            ):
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
    updates = updates_of(own, _LAYER_DEFAULTS, lambda x: argument(call, x.position, x.keyword), file.quote)
    update_arguments(change, updates, found)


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
