"""Describes the groups of a graph as layers, on the user's lines."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import torch
from torch.fx import Node

from qdqlint.report import Layer, Location
from qdqlint.worker.capture.constructions import Origin, assignment_in_class
from qdqlint.worker.capture.usercode import is_user_file, real_path
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export
from qdqlint.worker.flows.graphs.graph import SwitchableGraph
from qdqlint.worker.flows.graphs.groups import OpGroup, main_call, recurrent_weights, source_of
from qdqlint.worker.flows.graphs.sites import Sites

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_HIDDEN = (os.path.join(os.path.dirname(torch.__file__), ""), "<")
_PASSES = os.path.join("", "executorch", "backends", "")


def describe_layers(sites: Sites, export: Export, folded: Collection[str]) -> list[Layer]:
    """`folded` names the modules that had a batch norm folded into them."""
    holders = sites.holders()
    layers = (_describe(sites.graph, calls, export, folded) for calls in sites.calls)
    ties = _ties(sites)
    described = [
        replace(layer, readers=tuple(holders.get(index, ())), tied_to=ties.get(layer.fqn, ()))
        for index, layer in enumerate(layers)
    ]
    counted: dict[str, int] = {}
    for index, layer in enumerate(described):
        if layer.weight_qparams is None:  # A float weight is stored once, however many layers read it.
            if layer.weight_bytes in map(counted.get, layer.tied_to):
                described[index] = replace(layer, weight_bytes=0)
            counted[layer.fqn] = layer.weight_bytes
    return described


def _ties(sites: Sites) -> dict[str, tuple[str, ...]]:
    """For each layer, the others that read the same parameter as their weight."""
    owners: dict[int, dict[str, None]] = defaultdict(dict)
    for group in sites.groups:
        value = sites.graph.attributes.get(source_of(group.weight_node)) if group.weight_node else None
        if isinstance(value, torch.Tensor):
            owners[value.data_ptr()][group.fqn] = None
    return {name: tuple(x for x in names if x != name) for names in owners.values() for name in names}


def _describe(graph: SwitchableGraph, calls: list[OpGroup], export: Export, folded: Collection[str]) -> Layer:
    group = main_call(calls)
    origin = _origin(group, export)
    weight_qparams = group.weight.site.qparams if group.weight else None
    size = sum(stored_bytes(graph.constant(each), None, 0) for each in recurrent_weights(graph, group.root))
    if group.weight_node:
        weight = graph.constant(group.weight_node)
        size = stored_bytes(weight, weight_qparams, ops.weight_channel_dim(group.root))
    lines = (next((each for each in frames_of(call.root) if is_user_file(each.path)), None) for call in calls)
    has_norm = group.weight_node is not None and group.module in folded
    return Layer(
        group.fqn,
        group.op,
        group.is_quantized,
        module=group.module,
        functional=group.functional,
        fused=("batch_norm",) * has_norm + tuple(map(ops.name, group.nodes[1:])),
        definition=origin.definition,
        library_definition=origin.library,
        calls=tuple(dict.fromkeys(filter(None, lines))),
        input_qparams=tuple(site.qparams for site in group.input_sites if site),
        weight_qparams=weight_qparams,
        output_qparams=group.output_site.qparams if group.output_site else None,
        weight_bytes=size,
        quantizes_for_readers=bool(group.is_quantized and group.output_site)
        and not group.quantizes_its_output,
        obstacle=group.obstacle,
    )


def frames_of(node: Node) -> list[Location]:
    """The lines that made a node, innermost first, without torch's own and those of Arm's passes."""
    trace = node.meta.get("stack_trace") or next((user.meta.get("stack_trace") for user in node.users), None)
    found = (frame for frame in reversed(_FRAME.findall(trace or "")) if _PASSES not in frame[0])
    return [Location(real_path(path), int(line)) for path, line in found if not path.startswith(_HIDDEN)]


def _origin(group: OpGroup, export: Export) -> Origin:
    written = next(iter(frames_of(group.root)), None)
    by_user = written is not None and is_user_file(written.path)
    if not group.functional or (group.weight_node and group.fqn in export.origins):
        origin = export.origins.get(group.fqn) or _from_class_source(group)
        if origin and origin.definition:
            return origin
    if by_user:
        return Origin(written)
    enclosing = (export.origins.get(path) for path, _ in reversed(ops.module_stack(group.root)))
    definition = next((origin.definition for origin in enclosing if origin and origin.definition), None)
    return Origin(definition, written)


def _from_class_source(group: OpGroup) -> Origin | None:
    """For a graph that was loaded from a file, whose modules this run never built."""
    stack = ops.module_stack(group.root)
    for (parent, cls), (path, _) in reversed(list(pairwise(stack))):
        attribute = path.removeprefix(parent).lstrip(".").partition(".")[0]
        found = _imported_class(cls)
        if found and (location := assignment_in_class(found, attribute)) and is_user_file(location.path):
            return Origin(location)
    return None


def _imported_class(name: str) -> type | None:
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        if module := sys.modules.get(".".join(parts[:split])):
            found = reduce(lambda owner, part: getattr(owner, part, None), parts[split:], module)  # type: ignore[arg-type,return-value]
            return found if isinstance(found, type) else None
    return None
