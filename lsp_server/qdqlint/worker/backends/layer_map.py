"""Traces the nodes of any stage back to the conversion's layers, and to the user's lines."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from qdqlint.report import Layer
from qdqlint.report.lowering import OpOrigin
from qdqlint.worker.backends import nodes
from qdqlint.worker.capture.usercode import is_user_file
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.groups import OpGroup
from qdqlint.worker.flows.graphs.layers import frames_of


class LayerMap:
    """Tells which layer a node belongs to, however many passes have rewritten it."""

    def __init__(self, export: Export, layers: Iterable[Layer] = (), groups: Iterable[OpGroup] = ()) -> None:
        self._definitions = {module: origin.definition for module, origin in export.origins.items()}
        self._by_lineage: dict[nodes.Lineage, OpOrigin] = {}
        places = {layer.fqn: layer.definition or next(iter(layer.calls), None) for layer in layers}
        for group in groups:
            site = OpOrigin(group.fqn, places.get(group.fqn))
            for node in group.nodes:
                if names := nodes.lineage(node):
                    own = (*names, node.meta["original_name"])
                    self._by_lineage[own] = site
                    self._by_lineage.setdefault(names, site)

    def of(self, node: Node) -> OpOrigin:
        """An auxiliary op, or one that a pass added without a trace, belongs to the layer that feeds it."""
        while node.all_input_nodes and (nodes.is_auxiliary(node) or not ops.module_stack(node)):
            if node.all_input_nodes[0].op != "call_function":
                break
            node = node.all_input_nodes[0]
        known = (self._by_lineage.get(names) for names in nodes.ancestries(node))
        site = next(filter(None, known), None) or self._outside_layers(node)
        feeders = [each for each in node.all_input_nodes if each.op == "call_function"]
        is_generated = not site.location and not node.meta.get("stack_trace") and not nodes.lineage(node)
        return self.of(feeders[-1]) if is_generated and feeders else site

    def _outside_layers(self, node: Node) -> OpOrigin:
        stack = ops.module_stack(node)
        module, cls = stack[-1] if stack else ("", "")
        written = next((frame for frame in frames_of(node) if is_user_file(frame.path)), None)
        if module and cls.startswith("torch.nn.") and "container" not in cls:
            return OpOrigin(module, self._definitions.get(module) or written)
        enclosing = (self._definitions.get(path) for path, _ in reversed(stack))
        return OpOrigin(
            f"{module}.{_first_name(node)}".lstrip("."), written or next(filter(None, enclosing), None)
        )


def _first_name(node: Node) -> str:
    """The op as the user wrote it, before any decomposition."""
    names = nodes.lineage(node)
    return names[0].partition("@")[0].rstrip("0123456789").strip("_") if names else nodes.short_name(node)
