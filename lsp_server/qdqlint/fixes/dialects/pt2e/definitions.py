"""The few definitions that a fix may have to add to the user's file, which must run without qdqlint."""

from qdqlint.fixes.code import Definition
from qdqlint.source.edits import Import

OBSERVERS = "torchao.quantization.pt2e"
QUANTIZERS = "torchao.quantization.pt2e.quantizer"
COMPOSABLE = Import(f"{QUANTIZERS}.composable_quantizer", "ComposableQuantizer")

IN_LAYERS = Definition(
    "in_layers",
    '''\
def in_layers(*names):
    """Selects these layers with their weights and fused ReLUs, both of which a rule by name misses."""

    def selects(node):
        op = node.name.rstrip("_0123456789")
        if op in ("relu", "hardtanh"):
            return selects(node.args[0])
        module = [("",), *node.meta.get("nn_module_stack", {}).values()][-1][0]
        return node.op == "get_attr" or module in names or f"{module}.{op}".lstrip(".") in names

    return selects''',
)

ARM_IN_LAYERS = Definition(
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

KEEP_FLOAT = Definition(
    "KeepFloat",
    '''\
class KeepFloat(Quantizer):
    """Claims the selected nodes, so that the quantizers after it leave them in float."""

    def __init__(self, selects):
        self.selects = selects

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.op == "call_function" and self.selects(node):
                node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
        return model

    def validate(self, model):
        pass''',
    (Import(QUANTIZERS, "Quantizer"), Import(QUANTIZERS, "QuantizationAnnotation")),
)

WITH_WEIGHTS = Definition(
    "with_weights",
    """\
def with_weights(config, observer, **changes):
    spec = dataclasses.replace(config.weight, observer_or_fake_quant_ctr=observer, **changes)
    return dataclasses.replace(config, weight=spec)""",
    (Import("dataclasses"),),
)

WITH_ACTIVATIONS = Definition(
    "with_activations",
    """\
def with_activations(config, observer=None, **changes):
    observer = observer or config.input_activation.observer_or_fake_quant_ctr
    spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer, **changes)
    output = None if spec.is_dynamic else spec
    return dataclasses.replace(config, input_activation=spec, output_activation=output)""",
    (Import("dataclasses"),),
)
