"""Makes a conversion of a switchable graph, and gives its layers their shadows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from qdqlint.report import Conversion, Layer, QParams
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.model_pair import Shadows, Site, Weight
from qdqlint.worker.compare.observed import ObserverShadows, Recipe
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.groups import OpGroup, main_call
from qdqlint.worker.flows.graphs.pair import GraphPair


def captured_conversion(
    flow: str, models: GraphPair, converted: nn.Module, export: Export, batches: BatchStore, **known: Any
) -> CapturedConversion:
    """`known` are the fields of `Conversion` that only the flow knows."""
    model, tree = export.root_class.rpartition(".")[2], tree_of(export.origins)
    conversion = Conversion(
        flow, user_location(), model=model, layers=tuple(models.layers), tree=tree, **known
    )
    examples = [export.example] if export.example else []
    return CapturedConversion(conversion, models, converted, models.runnable, batches, examples)


def observer_shadows(
    graph: SwitchableGraph,
    layers: Sequence[Layer],
    calls: Sequence[list[OpGroup]],
    recipes_for: Callable[[Layer, OpGroup], list[Recipe]],
) -> Shadows:
    """`recipes_for` is asked for each layer that another qconfig could change."""
    family = ObserverShadows()
    for index, (layer, group) in enumerate(zip(layers, map(main_call, calls), strict=True)):
        passes_through = group.op in ops.ON_THE_SAME_GRID - ops.JOINS and not layer.readers
        if not (layer.obstacle or passes_through) and (recipes := recipes_for(layer, group)):
            family.add(index, recipes, _weight_of(graph, group))
    return family.build()


def _weight_of(graph: SwitchableGraph, group: OpGroup) -> Weight | None:
    node = group.weight_node
    if group.weight or node is None:
        return group.weight
    unquantized = Site(group.layer, "weight", QParams("float32"), None, ops.weight_channel_dim(group.root))
    return Weight(unquantized, lambda: graph.constant(node), lambda: graph.constant(node))
