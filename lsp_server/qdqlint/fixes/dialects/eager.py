"""Writes a fix as `.qconfig` assignments, ahead of the call that reads them.

An assignment beats every entry of a `qconfig_spec`, so it serves `quantize_dynamic` as well. Among static
layers, a qconfig of None alone would hand a float layer a quantized tensor, so that layer also gets stubs.
"""

from __future__ import annotations

import ast
import dataclasses

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import NONE, Code, Definition
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.qconfig import LIBRARY, QConfig, named, observer_for
from qdqlint.fixes.syntax import argument, model_name, own_statement
from qdqlint.report import Conversion, Layer
from qdqlint.report.layer import CUSTOM, FLOAT, FUSE_NORM, REDUCE_RANGE
from qdqlint.rules.fix_types import Keys
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import inline

_ENTRY_POINTS = ("prepare", "prepare_qat", "quantize", "quantize_qat", "quantize_dynamic")
_DYNAMIC = {"per-channel": "per_channel_dynamic_qconfig", "float16": "float16_dynamic_qconfig"}
_DYNAMIC_TYPES = {name.lower(): name for name in ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell")}

_KEEP_FLOAT = Definition(
    "keep_float",
    '''\
def keep_float(model, name, qconfig):
    """Dequantizes ahead of the layer, and quantizes again after it."""
    layer = model.get_submodule(name)
    between_stubs = torch.nn.Sequential(DeQuantStub(), layer, QuantStub())
    between_stubs.qconfig = qconfig
    layer.qconfig = None
    model.set_submodule(name, between_stubs)''',
    (Import("torch"), Import(LIBRARY, "DeQuantStub"), Import(LIBRARY, "QuantStub")),
)


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return conversion.config is not None and conversion.config.dialect == "dynamic"


def write(change: ConfigChange) -> None:
    fused = _take_fusions(change)
    with or_paste(lambda: _snippet(change, fused)):
        if not (found := change.builder.call(change.config.built, _ENTRY_POINTS)):
            raise NotEditableError("a library prepares the model, so there is no line of yours to edit")
        file, call = found
        if not (name := model_name(argument(call, 0, "model"))):
            raise NotEditableError("the model has no name where it is handed over")
        if not (statement := own_statement(file.source, call)):
            raise NotEditableError("the model is not handed over in a statement of its own")
    model = inline(file.source, name)
    lines = _fusing(change, fused, model, file.quote)
    lines += _change_global(change, file, call, model) if change.everywhere else []
    for layer, keys in change.swaps:
        override = change.override_of(layer)
        is_its_own = override is not None and override.pattern == layer.module
        if not (is_its_own and not _needs_stubs(layer, keys) and _rewrite_assignment(change, layer, keys)):
            lines.append(_line(change, layer, keys, model, file.quote))
    if lines:
        change.builder.insert(file, statement, Code.join("\n", lines))


def _take_fusions(change: ConfigChange) -> list[Layer]:
    """The layers to fuse. Fusing is no part of a qconfig, so its key is taken out of `change`."""

    def others(keys: Keys) -> Keys:
        return tuple(key for key in keys if key != FUSE_NORM)

    layers = [layer for layer, keys in change.swaps if FUSE_NORM in keys]
    if FUSE_NORM in change.everywhere:
        layers = [layer for layer in change.conversion.layers if layer.fusible]
    change.everywhere = others(change.everywhere)
    change.swaps = [(layer, others(keys)) for layer, keys in change.swaps if others(keys)]
    return layers


def _fusing(change: ConfigChange, layers: list[Layer], model: str, quote: str) -> list[Code]:
    groups = (", ".join(string_literal(name, quote) for name in (x.module, *x.fusible)) for x in layers)
    table = ", ".join(f"[{group}]" for group in groups)
    function = named("fuse_modules_qat" if change.config.dialect == "qat" else "fuse_modules")
    return [function.inside("", f"({model}, [{table}], inplace=True)")] if layers else []


def _snippet(change: ConfigChange, fused: list[Layer]) -> Code:
    lines = [_line(change, layer, keys, "model", '"') for layer, keys in change.swaps]
    if change.everywhere:
        value = _changed(change, QConfig(Code("model.qconfig")), change.everywhere, _typical_layer(change))
        target = "qconfig" if change.config.dialect == "dynamic" else "model.qconfig"
        lines.insert(0, value.inside(f"{target} = "))
    return Code.join("\n", [*_fusing(change, fused, "model", '"'), *lines])


def _global_layers(change: ConfigChange) -> list[Layer]:
    layers = change.conversion.layers
    return [each for each in layers if (override := change.override_of(each)) and override.scope == "global"]


def _typical_layer(change: ConfigChange) -> Layer:
    if not (layers := _global_layers(change)):
        raise NotEditableError("no qconfig is set on the whole model")
    return next((each for each in layers if each.candidate(change.everywhere[-1])), layers[0])


def _change_global(change: ConfigChange, file: EditableFile, call: ast.Call, model: str) -> list[Code]:
    """Edits in place where it can, and returns the lines that have to be added."""
    keys, layer = change.everywhere, _typical_layer(change)
    if _rewrite_assignment(change, layer, keys):
        return []
    value = _changed(change, QConfig(Code(f"{model}.qconfig")), keys, layer)
    if (override := change.override_of(layer)) and override.dialect == "eager":
        return [value.inside(f"{model}.qconfig = ")]
    match spec := argument(call, 1, "qconfig_spec"):
        case ast.Call(ast.Attribute(ast.Name("dict"), "fromkeys"), [_, old]):
            change.builder.wrap(file, old, value)
        case None | ast.Constant(None):
            names = dict.fromkeys(_DYNAMIC_TYPES.get(each.op, "Linear") for each in _global_layers(change))
            entries = Code.join(", ", (value.inside(f"torch.nn.{name}: ") for name in names))
            table = entries.inside("{", "}", Import("torch"))
            if spec:
                change.builder.wrap(file, spec, table)
            else:
                file.add_last(call, f"qconfig_spec={change.builder.use(file, table, call)}")
        case _:
            file.surround(spec, "dict.fromkeys(", f", {change.builder.use(file, value, call)})")
    return []


def _rewrite_assignment(change: ConfigChange, layer: Layer, keys: Keys) -> bool:
    """Changes the statement that gives the layer its qconfig. False if there is none that sets only that."""
    override = change.override_of(layer)
    if not override or override.dialect != "eager":
        return False
    is_alone = sum(each.location == override.location for each in change.conversion.overrides) == 1
    if not (is_alone and (at := change.builder.moved(override.location))):
        return False
    file = change.builder.file(at.path)
    match [node for node in file.source.nodes_on(at.line) if isinstance(node, ast.Assign)]:
        case [ast.Assign([ast.Attribute(attr="qconfig")], old)]:
            new = _changed(change, QConfig.parse(file.source, old), keys, layer)
            file.rewrite(old, change.builder.use(file, new, old))
            return True
    return False


def _needs_stubs(layer: Layer, keys: Keys) -> bool:
    return FLOAT in keys and layer.output_qparams is not None


def _line(change: ConfigChange, layer: Layer, keys: Keys, model: str, quote: str) -> Code:
    def qconfig_of(name: str) -> str:
        return model + f".get_submodule({string_literal(name, quote)})" * bool(name) + ".qconfig"

    override = change.override_of(layer)
    now = qconfig_of(override.pattern if override else "")
    if _needs_stubs(layer, keys):
        return Code(f"keep_float({model}, {string_literal(layer.module, quote)}, {now})", (_KEEP_FLOAT,))
    return _changed(change, QConfig(Code(now)), keys, layer).inside(f"{qconfig_of(layer.module)} = ")


def _changed(change: ConfigChange, qconfig: QConfig, keys: Keys, layer: Layer) -> Code:
    for key in keys:
        if key == FLOAT:
            return NONE
        if key.startswith(CUSTOM):
            qconfig = QConfig(change.custom_config(key))
        elif change.config.dialect == "dynamic":
            qconfig = QConfig(named(_DYNAMIC[key]))
        elif key == REDUCE_RANGE:
            qconfig = qconfig.with_reduced_range(
                None if change.config.dialect == "qat" else layer.output_qparams
            )
        elif key == "per-channel":
            qconfig = qconfig.per_channel(is_qat=change.config.dialect == "qat")
        else:  # Another kind of observer, for the same integers.
            assert layer.output_qparams
            observer = observer_for(dataclasses.replace(layer.output_qparams, observer=key))
            qconfig = qconfig.having(activation=observer)
    return qconfig.code
