"""Overrides of `TOSAQuantizer` and its subclasses, of which the last one wins.

An override by name misses a ReLU outside the module, which splits their fusion, and cannot single out a
functional op. Those take a node finder.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import NONE, Code, Definition
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.insertion_point import InsertionPoint
from qdqlint.fixes.dialects.pt2e.configs import ARM_A8W8, ARM_A16W8, WEIGHT_FORMATS, changed
from qdqlint.fixes.name_lists import NAME, having
from qdqlint.fixes.syntax import argument
from qdqlint.report import ConfigSource, Layer
from qdqlint.report.candidate import Keys
from qdqlint.source.edits import Import, string_literal

_LEGACY = "arm-legacy"
QUANTIZERS = ("arm", _LEGACY)
_WIDTHS = {"int8": ARM_A8W8, "int16": ARM_A16W8}
_GRANULARITIES = ("per-channel", "per-tensor")
_IN_LAYERS = Definition(
    "InLayers",
    '''\
class InLayers(NodeFinder):
    """Finds these layers with the ops that are fused into them, which a rule by name misses."""

    def __init__(self, *names):
        self.names = names

    def find_nodes(self, model):
        return (node for node in model.graph.nodes if self.selects(node))

    def selects(self, node):
        if node.op != "call_function":
            return False
        op = node.target.__name__.partition(".")[0].rstrip("_")
        if op in ("batch_norm", "relu", "hardtanh") and self.selects(node.args[0]):
            return True
        module = [("",), *node.meta.get("nn_module_stack", {}).values()][-1][0]
        return module in self.names or f"{module}.{op}".lstrip(".") in self.names''',
    (Import("executorch.backends.arm.quantizer.arm_quantizer_utils", "NodeFinder"),),
)


def own_config(change: ConfigChange, keys: Keys, layers: Sequence[Layer], dialect: str) -> Code | None:
    """Arm's own config for the activation width that `keys` ask for. None if they ask for no width."""
    last = max((index for index, key in enumerate(keys) if key in _WIDTHS), default=None)
    if last is None or dialect != "arm":
        return None
    now = [layer.weight_qparams.granularity for layer in layers if layer.weight_qparams]
    granularity = ["per-channel", *now[:1], *(key for key in keys if key in _GRANULARITIES)][-1]
    arguments = [f"is_per_channel={granularity == 'per-channel'}"] * bool(now)
    arguments += ["is_qat=True"] * any(map(_is_trained, layers))
    factory = _WIDTHS[keys[last]]
    rest = tuple(key for key in keys[:last] if key in WEIGHT_FORMATS)
    rest += tuple(key for key in keys[last + 1 :] if key not in _GRANULARITIES)
    return changed(change, Code(f"{factory.name}({', '.join(arguments)})", (factory,)), rest, dialect)


def _is_trained(layer: Layer) -> bool:
    return any(each.observer == "moving average" for each in layer.input_qparams)


def override_for(layer: Layer, config: Code | None, source: ConfigSource) -> Code:
    """The call, without its receiver, and with `NAME` for the layer."""
    config = config or NONE
    is_legacy = source.dialect == _LEGACY  # It keeps fusions, and has no finders.
    folded = () if _is_trained(layer) else ("batch_norm",)
    if layer.fqn == layer.module and (is_legacy or all(each in folded for each in layer.fused)):
        return config.inside(f"set_module_name({NAME}, ", ")")
    override = config.inside("set_node_finder(", f", InLayers({NAME}))", _IN_LAYERS)
    if is_legacy:
        reason = f"with use_composable_quantizer=False there is no rule for {layer.fqn} alone"
        raise NotEditableError(reason, pasted(layer, override).snippet)
    return override


def pasted(layer: Layer, override: Code) -> Code:
    return having(override, string_literal(layer.selector)).inside("quantizer.")


def write_overrides(overrides: Mapping[str, Code], point: InsertionPoint) -> None:
    added = {}
    for selector, override in overrides.items():
        earlier = point.calls_of("set_module_name", selector)
        for call in point.calls_of("set_node_finder"):
            match argument(call, 1, "node_finder"):
                case ast.Call(ast.Name(_IN_LAYERS.name), [ast.Constant(name)]) if name == selector:
                    earlier.append(call)
        for call in earlier:
            code = having(override, string_literal(selector, point.file.quote))
            point.file.replace_method_call(call, point.use(code))
        if not earlier:
            added[selector] = override
    point.add_calls(added)
