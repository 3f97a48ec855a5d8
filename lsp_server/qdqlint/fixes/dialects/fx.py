"""Writes a fix as overrides of the user's `QConfigMapping`: by name for a module, by call order for an op."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import NONE, ORIGINAL, Code
from qdqlint.fixes.dialects.arguments import own_value, written_entries
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.insertion_point import InsertionPoint, locate
from qdqlint.fixes.dialects.qconfig import (
    LIBRARY,
    OBSERVERS,
    PER_TENSOR,
    QConfig,
    add_per_tensor_exceptions,
    named,
    observer_for,
    where_written,
)
from qdqlint.fixes.name_lists import NAME, statements_for
from qdqlint.fixes.syntax import argument
from qdqlint.report import Conversion, Layer, Override, QParams
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import CUSTOM, FLOAT, REDUCE_RANGE
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

_WHOLE = {"dynamic": "per_channel_dynamic_qconfig", "float16": "float16_dynamic_qconfig"}
_MULTI = "multi:"
"""Starts the key of a candidate from a `QConfigMultiMapping`."""
_BY_ORDER = "set_module_name_object_type_order"
_SETTERS = {
    "global": "set_global",
    "name": "set_module_name",
    "regex": "set_module_name_regex",
    "type": "set_object_type",
    "operator": _BY_ORDER,
}
_TABLES = {"name": "module_name_qconfigs", "regex": "module_name_regex_qconfigs"}
_DICT_KEYS = {"type": "object_type", "name": "module_name", "regex": "module_name_regex"}
_TORCH_LAYER = re.compile(r"Linear|Conv(Transpose)?[123]d|LayerNorm|PReLU|Embedding|(LSTM|GRU|RNN)(Cell)?")

_Selector = tuple[str, Code]
"""A method of the mapping, and its arguments before the qconfig."""


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return key in _WHOLE


def write(change: ConfigChange) -> None:
    add_per_tensor_exceptions(change)
    with or_paste(lambda: _snippet(change)):
        point = _locate(change)
    added = {}
    if change.everywhere:
        _change_in_place(change)
    if _repeats_the_mapping(change, point):
        point = _with_a_variable(change, point)
    for selector, qconfig in _overrides(change, point).items():
        if earlier := list(_earlier_qconfigs(point, *selector)):
            point.file.rewrite(max(earlier, key=point.file.source.span), point.use(qconfig))
        else:
            added[selector] = qconfig
    point.remove_from_loops({layer.module for layer, _ in change.swaps})
    if len(added) > 1:  # A longer chain of calls is hard to read once it is wrapped.
        point = _with_a_variable(change, point)
    if point.variable:
        for statement in _statements(point.variable, added, point.file):
            point.add_statement(statement)
        point.finish()
    elif added:
        point.wrap(Code.join(".", [_changeable(change, point, ORIGINAL), *starmap(_call, added.items())]))


def _with_a_variable(change: ConfigChange, point: InsertionPoint) -> InsertionPoint:
    return point.with_a_variable("qconfig_mapping", _changeable(change, point, ORIGINAL))


def _repeats_the_mapping(change: ConfigChange, point: InsertionPoint) -> bool:
    """Whether a new rule would make the mapping again to read it. One inside it could not use a variable."""
    if point.variable or not isinstance(point.expression, ast.Call):
        return False
    overrides, mapping = _overrides(change, point), inline(point.file.source, point.expression)
    if any(any(_earlier_qconfigs(point, *selector)) for selector in overrides):
        return False
    return any(mapping in each.text for each in overrides.values())


def _broad_rules(change: ConfigChange) -> list[Override]:
    return [each for each in change.defaults if each.scope != "global"]


def _rules_in_place(change: ConfigChange) -> list[Override]:
    """Those that a new default changes where they stand. Without any, it is a call of `set_global`."""

    def is_written_out(rule: Override) -> bool:
        if not (found := _given_qconfig(change, rule)):
            return False
        return change.config.dialect == "fx-dict" or where_written(change, *found) is not found[1]

    return _broad_rules(change) or list(filter(is_written_out, change.defaults))


def _change_in_place(change: ConfigChange) -> None:
    """Also those with no layer, since the types that a fusion joins must have equal qconfigs."""
    rules = [each for each in _rules_in_place(change) if not _has_no_use_for_it(change, each)]
    given = dict.fromkeys(filter(None, (_given_qconfig(change, each) for each in rules)))
    if rules and (not given or any(change.is_exported(*each) for each in given)):
        raise NotEditableError("the rules of the mapping are not this script's own")
    for file, node in given:
        old = where_written(change, file, node)
        new = _changed(change, QConfig.parse(file.source, old), change.everywhere, change.conversion.layers)
        file.rewrite(old, change.builder.use(file, new, old))


def _has_no_use_for_it(change: ConfigChange, rule: Override) -> bool:
    """As with the rule for embeddings, which any other qconfig would leave in float."""
    layers = [each for each in change.followers if change.override_of(each) is rule and each.weight_qparams]
    return bool(layers) and not any(each.candidate(key) for each in layers for key in change.everywhere)


def _statements(mapping: str, overrides: Mapping[_Selector, Code], file: EditableFile | None) -> list[Code]:
    by_name, others = {}, []
    for (method, arguments), qconfig in overrides.items():
        if method == _SETTERS["name"]:
            by_name[ast.literal_eval(arguments.text)] = qconfig.inside(f"{mapping}.{method}({NAME}, ", ")")
        else:
            others.append(_call((method, arguments), qconfig).inside(f"{mapping}."))
    return [*others, *statements_for(file, by_name)]


def _locate(change: ConfigChange) -> InsertionPoint:
    if change.config.dialect != "fx-dict":
        return locate(change, "qconfig_mapping")
    found = change.builder.call(change.config.used, ("prepare_fx", "prepare_qat_fx"))
    if not (found and (given := argument(found[1], 1, "qconfig_mapping"))):
        raise NotEditableError("the config is not handed over in your own code")
    return InsertionPoint(change.builder, found[0], given, given)


def _changeable(change: ConfigChange, point: InsertionPoint, mapping: Code) -> Code:
    """The user's config as a `QConfigMapping` that may be changed."""
    if change.config.dialect == "fx-dict":
        return mapping.inside("QConfigMapping.from_dict(", ")", Import(LIBRARY, "QConfigMapping"))
    if point.is_shared and not ast.unparse(point.expression).startswith(("copy.deepcopy(", "deepcopy(")):
        return mapping.inside("copy.deepcopy(", ")", Import("copy"))
    return point.as_receiver(mapping)


def _overrides(change: ConfigChange, point: InsertionPoint | None) -> dict[_Selector, Code]:
    """Without a point, they are for pasting."""

    def qconfig(override: Override | None, keys: Keys, layers: Sequence[Layer]) -> Code:
        is_whole = any(key in (FLOAT, *_WHOLE) or key.startswith((CUSTOM, _MULTI)) for key in keys)
        base = _current(change, override, point) if point and not is_whole else QConfig(Code("qconfig"))
        return _changed(change, base, keys, layers)

    layers, found = change.conversion.layers, {}
    default = next((each for each in reversed(change.conversion.overrides) if each.scope == "global"), None)
    if change.everywhere and not (_rules_in_place if point else _broad_rules)(change):
        found["set_global", Code("")] = qconfig(default, change.everywhere, layers)
    for layer, own_keys in change.swaps:
        override = change.override_of(layer) or default
        follows = any(override is each for each in (default, *change.defaults))
        keys = change.everywhere + own_keys if follows else own_keys
        code = qconfig(override, keys, [layer] if all(map(layer.candidate, keys)) else [layer, *layers])
        found |= dict.fromkeys(_selectors(layer, point.file.quote if point else '"'), code)
    return found


def _given_qconfig(change: ConfigChange, override: Override) -> tuple[EditableFile, ast.expr] | None:
    """None unless the user's own code sets the override."""
    if change.config.dialect == "fx-dict":
        return _qconfig_in_dict(change, override)
    setter = _SETTERS[override.scope]
    if not (found := change.builder.call(override.location, [setter])):
        return None
    file, call = found
    given = _qconfig_argument(call) if getattr(call.func, "attr", None) == setter else None
    return (file, given) if given else None


def _qconfig_in_dict(change: ConfigChange, override: Override) -> tuple[EditableFile, ast.expr] | None:
    point = _locate(change)
    table = own_value(change, point.file, point.expression)
    entries = written_entries(table) if isinstance(table, ast.Dict) else {}
    if override.scope == "global":
        return (point.file, entries[""]) if "" in entries else None
    rules = entries.get(_DICT_KEYS.get(override.scope))
    for rule in reversed(rules.elts) if isinstance(rules, ast.List | ast.Tuple) else ():
        match rule:
            case ast.Tuple([ast.Constant(key) | ast.Name(key) | ast.Attribute(_, key), qconfig]):
                if key == override.pattern:
                    return point.file, qconfig
    return None


def _current(change: ConfigChange, override: Override | None, point: InsertionPoint) -> QConfig:
    """The qconfig of `override`, as code that holds at `point`."""
    if found := override and _given_qconfig(change, override):
        file, given = found
        if not _varies(file.source, given) and point.can_copy(file, given):
            return QConfig.parse(file.source, given)
    mapping = Code(point.variable or inline(point.file.source, point.expression))
    is_a_mapping = change.config.dialect != "fx-dict" and isinstance(point.expression, ast.Name)
    if not (point.variable or is_a_mapping):
        mapping = _changeable(change, point, mapping)
    match override:
        case Override("global"):
            return QConfig(mapping.inside("", ".global_qconfig"))
        case Override(scope, pattern) if scope in _TABLES:
            name = string_literal(pattern, point.file.quote)
            return QConfig(mapping.inside("", f".{_TABLES[scope]}[{name}]"))
        case Override("type", pattern) if _TORCH_LAYER.fullmatch(pattern):
            return QConfig(mapping.inside("", f".object_type_qconfigs[torch.nn.{pattern}]", Import("torch")))
    reason = "the qconfig that the layer has now is not at hand in your code"
    raise NotEditableError(reason, _snippet(change).snippet)


def _varies(source: Source, expression: ast.expr) -> bool:
    """Whether it reads a variable that a loop around it assigns."""
    loops = (each for each in source.ancestors(expression) if isinstance(each, ast.For | ast.While))
    names = (node for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return any(isinstance(node, ast.Name) and node.id in assigned for node in ast.walk(expression))


def _changed(change: ConfigChange, qconfig: QConfig, keys: Keys, layers: Sequence[Layer]) -> Code:
    """Each key's candidate is taken from the first of `layers` that has it."""
    activation: QParams | None = None
    for key in keys:
        found = next(filter(None, (layer.candidate(key) for layer in layers)), None)
        if key == FLOAT:
            return NONE
        if key.startswith(CUSTOM):
            qconfig = QConfig(change.custom_config(key))
        elif key in _WHOLE:
            qconfig = QConfig(named(_WHOLE[key]))
        elif key in ("per-channel", PER_TENSOR):
            qconfig = qconfig.with_weights(key, change.is_qat)
        elif key == REDUCE_RANGE:
            outputs = (layer.output_qparams for layer in layers if layer.weight_qparams)
            qconfig = qconfig.with_reduced_range(None if change.is_qat else next(outputs, None))
        elif key.startswith(_MULTI) and found:
            qconfig = _described(qconfig, found.weight, found.activation)
        elif found and found.activation and key != "default":
            fields = {"observer": key} if key in OBSERVERS else {"symmetric": key == "symmetric"}
            activation = dataclasses.replace(activation or found.activation, **fields)
            qconfig = qconfig.having(activation=observer_for(activation))
        elif key != "default":
            raise NotEditableError(f"a QConfig has no way to say {key}")
    return qconfig.code


def _described(qconfig: QConfig, weight: QParams | None, activation: QParams | None) -> QConfig:
    if activation is None:
        if not weight or weight.dtype != "float16":
            raise NotEditableError("this qconfig of the QConfigMultiMapping has to be copied by hand")
        return QConfig(named(_WHOLE["float16"]))
    inputs = named("default_dynamic_quant_observer") if activation.dynamic else observer_for(activation)
    weights = observer_for(weight) if weight else named("default_weight_observer")
    return qconfig.having(activation=inputs, weight=weights)


def _earlier_qconfigs(point: InsertionPoint, method: str, arguments: Code) -> Iterator[ast.expr]:
    wanted = ast.unparse(ast.parse(f"f({arguments.text})"))[2:-1]
    for call in point.calls_of(method):
        given = _qconfig_argument(call)
        if given and ", ".join(ast.unparse(each) for each in call.args if each is not given) == wanted:
            blocks = (ast.If, ast.For, ast.While)
            inside = (each for each in point.file.source.ancestors(call) if isinstance(each, blocks))
            if all(point.start in ast.walk(block) for block in inside):  # Or it may never run.
                yield given


def _snippet(change: ConfigChange) -> Code:
    return Code.join("\n", _statements("qconfig_mapping", _overrides(change, None), None))


def _call(selector: _Selector, qconfig: Code) -> Code:
    method, arguments = selector
    return Code.join(", ", [arguments, qconfig] if arguments.text else [qconfig]).inside(f"{method}(", ")")


def _selectors(layer: Layer, quote: str) -> Iterator[_Selector]:
    if not any(call.is_root for call in layer.call_orders):
        if not layer.module:
            reason = f"a QConfigMapping cannot select {layer.fqn} without other ops of its kind"
            raise NotEditableError(reason)
        yield "set_module_name", Code(string_literal(layer.module, quote))
    for call in layer.call_orders:
        arguments = f"{string_literal(call.module, quote)}, {call.callee}, {call.index}"
        yield _BY_ORDER, Code(arguments, (Import(call.callee.partition(".")[0]),))


def _qconfig_argument(call: ast.Call) -> ast.expr | None:
    position = {"set_global": 0, _BY_ORDER: 3}.get(callee(call), 1)
    return argument(call, position, "qconfig", "global_qconfig")
