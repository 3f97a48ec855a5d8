"""Turns a converted graph, and what was known of it before `prepare_pt2e`, into a conversion."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import fx, nn

from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.config_history import history_of
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import export_behind
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.layers import describe_layers
from qdqlint.worker.flows.graphs.pair import GraphPair
from qdqlint.worker.flows.graphs.sites import Sites
from qdqlint.worker.flows.pt2e import arm
from qdqlint.worker.flows.pt2e.candidates import recipes_for
from qdqlint.worker.flows.pt2e.overrides import QuantizerOverrides
from qdqlint.worker.flows.pt2e.quantizers import dialect_of

_UNSTABLE_OUTPUTS = "Outputs whose shape depends on the data are left out of the output SQNR."
_LOST_WRITES = (
    "The model changes a tensor in place after it is quantized. The quantized model may miss that change, "
    "and no layer is charged with the error; use out-of-place ops there."
)


class Pt2ePreparation:
    """What is known of a graph only before `prepare_pt2e`. It is the run's fact about the prepared one."""

    def __init__(self, model: fx.GraphModule, quantizer: Any = None) -> None:
        """Without a `quantizer`, the graph was prepared where we did not see it."""
        self.export = export_behind(model)
        self.overrides = QuantizerOverrides(quantizer, model)
        dialect = "arm-legacy" if arm.is_legacy(quantizer) else dialect_of(quantizer)
        self.config = None if quantizer is None else history_of(quantizer).source(dialect, user_location())
        self.history = history_of(quantizer)
        self.originals = arm.provenance_of(model) if "arm" in self.overrides.dialects else ()
        norms = (node for node in model.graph.nodes if self.config and ops.name(node) == "batch_norm")
        self.folded = {path for norm in norms for path, _ in ops.module_stack(norm.all_input_nodes[0])[-1:]}


def conversion_of(
    graph: SwitchableGraph,
    preparation: Pt2ePreparation,
    converted: nn.Module,
    batches: BatchStore | None = None,
) -> CapturedConversion:
    export, batches = preparation.export, BatchStore() if batches is None else batches
    computed = (node for node in graph.nodes if node not in graph.roundings and node not in graph.constants)
    arm.restore_provenance((node for node in computed if node.op == "call_function"), preparation.originals)
    sites = Sites(graph)
    layers = describe_layers(sites, export, preparation.folded)
    overrides, layers = preparation.overrides.resolve(layers, sites.calls)
    paths = (path for node in graph.nodes for path, _ in ops.module_stack(node))
    is_unstable = any(map(ops.has_data_dependent_shape, graph.output.all_input_nodes))
    return GraphPair(sites, layers, partial(recipes_for, preparation.overrides.entries)).captured(
        converted,
        export,
        batches,
        is_static=any(not site.qparams.dynamic for site in sites.by_node.values()),
        flow="pt2e",
        modules=tuple(name for name in dict.fromkeys([*export.origins, *paths]) if name),
        overrides=overrides,
        config=preparation.config,
        notes=(_UNSTABLE_OUTPUTS,) * is_unstable + (_LOST_WRITES,) * bool(graph.overwritten),
    )
