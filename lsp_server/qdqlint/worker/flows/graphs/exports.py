"""Remembers the eager model behind each exported graph, which knows its modules by name only."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import Tensor, fx, nn

from qdqlint.worker import capture
from qdqlint.worker.capture.constructions import Origin, origins_of
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch, address_of
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.wrapping import call_paused, wrap_optional


@dataclass(frozen=True)
class Export:
    """The eager model that a graph was made from: its class, its modules' lines and its example inputs."""

    root_class: str = ""
    origins: dict[str, Origin] = field(default_factory=dict)
    example: Batch | None = None
    storages: frozenset[int] = frozenset()


class _LatestExports(deque[Export]):
    def __init__(self) -> None:
        super().__init__(maxlen=64)


def record_exports(library: ModuleType) -> None:
    for name in ("export", "export_for_training", "load"):
        wrap_optional(library.export, name, _exporting)


def _exporting(run: capture.Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run.progress("Exporting")
    program, model = call_paused(real, *args, **kwargs), args[0] if args else kwargs.get("mod")
    with run.guarded():
        given = program.example_inputs
        example = given and Batch(given[0], given[1], autocast=Autocast.of_script()).cloned()
        origins = origins_of(model) if isinstance(model, nn.Module) else {"": Origin(user_location())}
        export = Export(_root_class(program.graph), origins, example, _storages(program.state_dict))
        capture.state().part(_LatestExports).append(export)
    run.progress("Running the script")
    return program


def export_behind(model: fx.GraphModule) -> Export:
    """The latest export that shares its weights with `model`; for a copy, the latest of the same class."""
    root_class, storages = _root_class(model.graph), _storages(model.state_dict())
    paths = {path for node in model.graph.nodes for path, _ in ops.module_stack(node)}
    alike = [each for each in reversed(capture.state().part(_LatestExports)) if each.root_class == root_class]
    alike.sort(key=lambda export: (export.storages.isdisjoint(storages), not paths <= export.origins.keys()))
    return alike[0] if alike else Export(root_class)


def _root_class(graph: fx.Graph) -> str:
    stacks = (ops.module_stack(node) for node in graph.nodes if node.op == "call_function")
    return next((stack[0][1] for stack in stacks if stack), "")


def _storages(state: dict[str, Any]) -> frozenset[int]:
    return frozenset(address_of(each) for each in state.values() if isinstance(each, Tensor))
