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
from qdqlint.fixes.dialects.eager.fusing import ahead_of_own_qconfigs, fusing_statements, take_fusions
from qdqlint.fixes.dialects.eager.spec import change_spec
from qdqlint.fixes.dialects.qconfig import (
    LIBRARY,
    PER_TENSOR,
    QConfig,
    add_per_tensor_exceptions,
    named,
    observer_for,
    where_written,
)
from qdqlint.fixes.name_lists import NAME, is_in_a_written_loop, remove_from_loops, statements_for
from qdqlint.fixes.syntax import argument, model_name, own_statement
from qdqlint.report import Conversion, Layer, Override
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import CUSTOM, FLOAT, REDUCE_RANGE
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import block_of, inline

_ENTRY_POINTS = ("prepare", "prepare_qat", "quantize", "quantize_qat", "quantize_dynamic")
_DYNAMIC = {"per-channel": "per_channel_dynamic_qconfig", "float16": "float16_dynamic_qconfig"}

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
_KEEP_FLOAT_WITH_OUTPUT = Definition(
    "keep_float_with_output",
    '''\
def keep_float_with_output(model, name, qconfig):
    """Dequantizes ahead of a layer whose output no quantized layer reads."""
    layer = model.get_submodule(name)
    after_a_stub = torch.nn.Sequential(DeQuantStub(), layer)
    after_a_stub.qconfig = qconfig
    layer.qconfig = None
    model.set_submodule(name, after_a_stub)''',
    (Import("torch"), Import(LIBRARY, "DeQuantStub")),
)


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return conversion.config is not None and conversion.config.dialect == "dynamic"


def write(change: ConfigChange) -> None:
    fused = take_fusions(change)
    add_per_tensor_exceptions(change)
    with or_paste(lambda: _snippet(change, fused)):
        if not (found := change.builder.call(change.config.built, _ENTRY_POINTS)):
            raise NotEditableError("a library prepares the model, so there is no line of yours to edit")
        file, call = found
        if not (name := model_name(argument(call, 0, "model"))):
            raise NotEditableError("the model has no name where it is handed over")
        if not (statement := own_statement(file.source, call)):
            raise NotEditableError("the model is not handed over in a statement of its own")
    model = inline(file.source, name)
    lines = fusing_statements(change, fused, model, file)
    if lines and (earlier := ahead_of_own_qconfigs(change, fused, file, statement)):
        change.builder.insert(file, earlier, Code.join("\n", lines))
        lines = []
    lines += _change_global(change, file, call, model) if change.everywhere else []
    by_name = {}
    for layer, keys in change.swaps:
        override = change.override_of(layer)
        found_own = _assignment(change, layer) if override and override.pattern == layer.module else None
        if found_own and is_in_a_written_loop(*found_own):
            now = QConfig.parse(found_own[0].source, found_own[1].value)
            by_name[layer.module] = _line(change, layer, keys, model, file.quote, now)
        elif not (found_own and not _needs_stubs(layer, keys) and _rewrite_assignment(change, layer, keys)):
            by_name[layer.module] = _line(change, layer, keys, model, file.quote)
    by_name |= _idle_stubs(change, model)
    block = block_of(file.source, statement)
    start = f"{ast.unparse(name)}.get_submodule("
    remove_from_loops(
        file, by_name, lambda x: file.source.parent(x) in block and ast.unparse(x).startswith(start)
    )
    if lines := lines + statements_for(file, by_name):
        change.builder.insert(file, statement, Code.join("\n", lines))


def _snippet(change: ConfigChange, fused: list[Layer]) -> Code:
    by_name = {layer.module: _line(change, layer, keys, "model", '"') for layer, keys in change.swaps}
    lines = statements_for(None, by_name | _idle_stubs(change, "model"))
    if change.everywhere:
        value = _changed(change, QConfig(Code("model.qconfig")), change.everywhere, _typical_layer(change))
        target = "qconfig" if change.config.dialect == "dynamic" else "model.qconfig"
        lines.insert(0, value.inside(f"{target} = "))
    return Code.join("\n", [*fusing_statements(change, fused, "model", None), *lines])


def _typical_layer(change: ConfigChange) -> Layer:
    if not (layers := change.followers):
        raise NotEditableError("no qconfig is set on the whole model")
    return (change.conversion.takers(change.everywhere[-1]) or layers)[0]


def _change_global(change: ConfigChange, file: EditableFile, call: ast.Call, model: str) -> list[Code]:
    """Edits in place where it can, and returns the lines that have to be added."""
    keys, layer = change.everywhere, _typical_layer(change)
    broad = _broad_rules(change)
    assigned = {rule.location: taker for rule, taker in broad if rule.dialect == "eager"}
    for taker in assigned.values():
        if not (found := _assignment(change, taker)):
            raise NotEditableError(f"the qconfig of {taker.fqn} is not set by a plain assignment")
        _rewrite_qconfig(change, *found, keys, taker)
    named_in_spec = {rule.pattern for rule, _ in broad if rule.dialect != "eager"}
    if not named_in_spec and (assigned or _rewrite_assignment(change, layer, keys)):
        return []
    value = _changed(change, QConfig(Code(f"{model}.qconfig")), keys, layer)
    if not broad and (override := change.override_of(layer)) and override.dialect == "eager":
        return [value.inside(f"{model}.qconfig = ")]
    change_spec(change, file, call, value, named_in_spec)
    return []


def _broad_rules(change: ConfigChange) -> list[tuple[Override, Layer]]:
    """Those that stand in for a global qconfig, each with a layer that can take the new default."""
    takers = {x.override: x for x in change.followers if any(map(x.candidate, change.everywhere))}
    rules = ((change.override_of(layer), layer) for layer in takers.values())
    return [(rule, layer) for rule, layer in rules if rule and rule.scope != "global"]


def _assignment(change: ConfigChange, layer: Layer) -> tuple[EditableFile, ast.Assign] | None:
    """The statement that gives the layer its qconfig."""
    override = change.override_of(layer)
    if not (override and override.dialect == "eager" and (at := change.builder.moved(override.location))):
        return None
    file = change.builder.file(at.path)
    match [node for node in file.source.nodes_on(at.line) if isinstance(node, ast.Assign)]:
        case [ast.Assign([ast.Attribute(attr="qconfig")]) as statement]:
            return file, statement
    return None


def _rewrite_assignment(change: ConfigChange, layer: Layer, keys: Keys) -> bool:
    """False if there is none that sets only that qconfig."""
    override, found = change.override_of(layer), _assignment(change, layer)
    if (
        not (override and found)
        or sum(x.location == override.location for x in change.conversion.overrides) > 1
    ):
        return False
    _rewrite_qconfig(change, *found, keys, layer)
    return True


def _rewrite_qconfig(
    change: ConfigChange, file: EditableFile, at: ast.Assign, keys: Keys, layer: Layer
) -> None:
    old = at.value if FLOAT in keys else where_written(change, file, at.value)
    new = _changed(change, QConfig.parse(file.source, old), keys, layer)
    file.rewrite(old, change.builder.use(file, new, old))


def _idle_stubs(change: ConfigChange, model: str) -> dict[str, Code]:
    """The statements that let a layer which goes to float have its input unrounded."""
    stubs = (x for x in change.conversion.layers if x.op == "quantize" and x.kernel_readers)
    idle = (stub.module for stub in stubs if _has_only_float_readers(change, stub))
    return dict.fromkeys(idle, Code(f"{model}.get_submodule({NAME}).qconfig = None"))


def _has_only_float_readers(change: ConfigChange, layer: Layer) -> bool:
    in_float = {each.fqn for each, keys in change.swaps if FLOAT in keys}
    return layer.kernel_readers is not None and in_float.issuperset(layer.kernel_readers)


def _needs_stubs(layer: Layer, keys: Keys) -> bool:
    return FLOAT in keys and layer.output_qparams is not None


def _line(
    change: ConfigChange, layer: Layer, keys: Keys, model: str, quote: str, now: QConfig | None = None
) -> Code:
    """The statement for one layer, with `NAME` for its name."""

    def qconfig_of(name: str) -> str:
        literal = NAME if name == layer.module else string_literal(name, quote)
        return model + f".get_submodule({literal})" * bool(name) + ".qconfig"

    override = change.override_of(layer)
    now = now or QConfig(Code(qconfig_of(override.pattern if override else "")))
    if _needs_stubs(layer, keys):
        helper = _KEEP_FLOAT_WITH_OUTPUT if _has_only_float_readers(change, layer) else _KEEP_FLOAT
        return now.code.inside(f"{helper.name}({model}, {NAME}, ", ")", helper)
    return _changed(change, now, keys, layer).inside(f"{qconfig_of(layer.module)} = ")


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
        elif key in ("per-channel", PER_TENSOR):
            qconfig = qconfig.with_weights(key, is_qat=change.config.dialect == "qat")
        else:  # Another kind of observer, for the same integers.
            assert layer.output_qparams
            observer = observer_for(dataclasses.replace(layer.output_qparams, observer=key))
            qconfig = qconfig.having(activation=observer)
    return qconfig.code
