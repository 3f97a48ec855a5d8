"""Rules of `TOSAQuantizer` and its subclasses, of which the last one wins.

A rule by name misses a ReLU outside the module, which splits their fusion, and cannot single out a functional
op. Those take a node finder.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from qdqlint.fixes.place import Place, argument
from qdqlint.fixes.plan import Keys
from qdqlint.fixes.pt2e.composite import selector_of
from qdqlint.fixes.pt2e.configs import ARM_A8W8, ARM_A16W8
from qdqlint.fixes.pt2e.definitions import ARM_IN_LAYERS
from qdqlint.fixes.workspace import Code, NotEditableError, Workspace
from qdqlint.report import Conversion, Layer
from qdqlint.source.edits import string_literal

_LEGACY = "arm-legacy"
_WIDTHS = {"int8": ARM_A8W8, "int16": ARM_A16W8}
_GRANULARITIES = ("per-channel", "per-tensor")


def is_the_quantizer(run: Conversion) -> bool:
    return bool(run.config and run.config.dialect in ("arm", _LEGACY))


def own_config(keys: Keys, layers: Sequence[Layer]) -> tuple[Code, Keys] | None:
    """Arm's config for the activation width that `keys` ask for, and the keys that are left to apply."""
    last = max((index for index, key in enumerate(keys) if key in _WIDTHS), default=None)
    if last is None:
        return None
    now = [layer.weight_qparams.granularity for layer in layers if layer.weight_qparams]
    granularity = ["per-channel", *now[:1], *(key for key in keys if key in _GRANULARITIES)][-1]
    arguments = [f"is_per_channel={granularity == 'per-channel'}"] * bool(now)
    arguments += ["is_qat=True"] * any(map(_is_trained, layers))
    factory = _WIDTHS[keys[last]]
    rest = tuple(key for key in keys[last + 1 :] if key not in _GRANULARITIES)
    return Code(f"{factory.name}({', '.join(arguments)})", (factory,)), rest


def _is_trained(layer: Layer) -> bool:
    return any(each.observer == "moving average" for each in layer.input_qparams)


def rule_for(layer: Layer, config: Code | None, run: Conversion, quote: str) -> Code:
    """The call, without its receiver."""
    name, config = string_literal(selector_of(layer), quote), config or Code("None")
    is_legacy = bool(run.config and run.config.dialect == _LEGACY)  # It keeps fusions, and has no finders.
    folded = () if _is_trained(layer) else ("batch_norm",)
    if layer.fqn == layer.module and (is_legacy or all(each in folded for each in layer.fused)):
        return config.inside(f"set_module_name({name}, ", ")")
    rule = config.inside("set_node_finder(", f", InLayers({name}))", ARM_IN_LAYERS)
    if is_legacy:
        reason = f"with use_composable_quantizer=False there is no rule for {layer.fqn} alone"
        raise NotEditableError(reason, rule.inside("quantizer.", "").snippet)
    return rule


def write_rule(selector: str, rule: Code, place: Place, workspace: Workspace) -> None:
    editor = place.editor
    text = workspace.use(editor, rule, place.start)
    earlier = list(_rules_for(selector, place))
    for call in earlier:
        editor.replace_method_call(call, text)
    if not earlier:
        place.add_call(text)


def _rules_for(selector: str, place: Place) -> Iterator[ast.Call]:
    for call in place.rule_calls("set_module_name"):
        match argument(call, 0, "module_name"):
            case ast.Constant(name) if name == selector:
                yield call
    for call in place.rule_calls("set_node_finder"):
        match argument(call, 1, "node_finder"):
            case ast.Call(ast.Name(ARM_IN_LAYERS.name), [ast.Constant(name)]) if name == selector:
                yield call
