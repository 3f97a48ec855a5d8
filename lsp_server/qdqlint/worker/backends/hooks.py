"""Wraps ExecuTorch's entry points, and extends the trail of each method that goes through them."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from qdqlint.report.lowering import StageName
from qdqlint.worker import capture
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.isolation import summary
from qdqlint.worker.backends.program import Program
from qdqlint.worker.backends.trail import Raised, Reasons, Step, Trail
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.graphs.exports import export_behind

_trails: SideTable[dict[str, Trail]] = SideTable(copied=lambda trails: trails)
"""By method, for each `EdgeProgramManager`."""


class _Call:
    """One call by the script. `to_edge_transform_and_lower` makes calls of `to_backend` within it."""

    def __init__(self, listener: capture.Listener, trails: dict[str, Trail], stage: StageName) -> None:
        self.listener = listener
        self.location = user_location()
        self.earlier = list(trails.values())
        self.trails = dict(trails)
        self.stage = stage
        self.reasons: Reasons = {}

    def change(self, method: str, **changes: Any) -> None:
        self.trails[method] = dataclasses.replace(self.trails[method], **changes)

    def reach(self, method: str, stage: StageName, manager: Any) -> None:
        with self.listener.guarded():
            step = Step(Program.of_export(manager.exported_program(method)), self.location)
            self.trails[method] = self.trails[method].reaching(stage, step)

    def reach_edge(self, manager: Any) -> None:
        """Or `lowered` anew, after passes over a program that is already partitioned."""
        for method, trail in self.trails.items():
            self.reach(method, "lowered" if trail.partitioners else "edge", manager)

    @contextlib.contextmanager
    def followed(self, activity: str) -> Iterator[None]:
        self.listener.progress(activity)
        _calls.append(self)
        try:
            with capture.paused():
                yield
        except Exception as error:
            for method in self.trails:
                self.change(method, raised=Raised(self.stage, self.location, *_blame(error)))
            self.listener.lowered(self.earlier, list(self.trails.values()))
            raise
        finally:
            _calls.pop()
        self.listener.lowered(self.earlier, list(self.trails.values()))


_calls: list[_Call] = []


def install() -> None:
    when_imported("executorch.exir.program._program", _wrap_entry_points)
    when_imported("executorch.exir.backend.utils", _wrap_reporters)


def _wrap_entry_points(module: ModuleType) -> None:
    wrap(module, "to_edge", _entering)
    wrap(module, "to_edge_transform_and_lower", _entering)
    wrap(module.EdgeProgramManager, "transform", _transforming)
    wrap(module.EdgeProgramManager, "to_backend", _partitioning)
    wrap(module.EdgeProgramManager, "to_executorch", _serializing)


def _wrap_reporters(module: ModuleType) -> None:
    wrap_if_present(module, "WhyNoPartition.__call__", _rejecting)
    wrap_if_present(module, "WhyNoPartitionReporter.report_reject", _rejecting)


def _rejecting(real: Callable[..., Any], reporter: Any, node: Any, reason: Any) -> Any:
    if _calls and isinstance(node, Node):
        _calls[-1].reasons.setdefault((node.name, nodes.lineage(node)), str(reason))
    return real(reporter, node, reason)


def _entering(real: Callable[..., Any], programs: Any, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener:
        return real(programs, *args, **kwargs)
    call = _Call(listener, {}, "edge")
    with listener.guarded():
        for method, program in (programs if isinstance(programs, dict) else {"forward": programs}).items():
            if isinstance(program, ExportedProgram):
                call.trails[method] = _trail_of(method, program, call)
    with call.followed("Lowering"):
        manager = real(programs, *args, **kwargs)
        for method, trail in call.trails.items():
            if not trail.partitioners:
                call.reach(method, "edge", manager)
        _trails[manager] = call.trails
    return manager


def _trail_of(method: str, program: ExportedProgram, call: _Call) -> Trail:
    example = None
    if program.example_inputs:
        leaves = pytree.tree_leaves(program.example_inputs)
        example = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    step = Step(Program.of_export(program).with_own_weights(), call.location)
    return Trail(method, call.location, export_behind(program.graph_module), example, {"exported": step})


def _continued(manager: Any, stage: StageName) -> _Call | None:
    listener, trails = capture.listener(), _trails.get(manager)
    return _Call(listener, trails, stage) if listener and trails else None


def _transforming(real: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _continued(manager, "edge")
    if not call:
        return real(manager, *args, **kwargs)
    if any(trail.partitioners for trail in call.earlier):
        call.stage = "lowered"
    with call.followed("Lowering"):
        transformed = real(manager, *args, **kwargs)
        call.reach_edge(transformed)
        _trails[transformed] = call.trails
    return transformed


def _partitioning(real: Callable[..., Any], manager: Any, partitioner: Any) -> Any:
    own = _continued(manager, "lowered")
    call = own or (_calls[-1] if _calls else None)
    if not call:
        return real(manager, partitioner)
    chosen = partitioner if isinstance(partitioner, dict) else dict.fromkeys(call.trails, partitioner)
    methods = [method for method in call.trails if method in chosen]
    with call.followed("Lowering") if own else contextlib.nullcontext():
        call.stage = "lowered"
        for method in methods:
            trail = call.trails[method]
            if "edge" not in trail.steps:
                call.reach(method, "edge", manager)
            partitioners = (*trail.partitioners, chosen[method])
            call.change(method, location=call.location, partitioners=partitioners)
        lowered = real(manager, partitioner)
        for method in methods:
            call.change(method, reasons=call.reasons | call.trails[method].reasons)
            call.reach(method, "lowered", lowered)
        _trails[lowered] = call.trails
    return lowered


def _serializing(real: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _continued(manager, "serialized")
    if not call:
        return real(manager, *args, **kwargs)
    with call.followed("Serializing"):
        for method in call.trails:
            call.change(method, config=args[0] if args else kwargs.get("config"))
        serialized = real(manager, *args, **kwargs)
        for method in call.trails:
            call.change(method, serialized=serialized)
            call.reach(method, "serialized", serialized)
    return serialized


def _blame(error: BaseException) -> tuple[str, Node | None]:
    """A pass manager wraps what a pass raises, so the first cause says the most."""
    node, seen = None, {error}
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            held = (frame.f_locals.get(name) for name in ("node", "n"))
            node = next(
                (each for each in held if isinstance(each, Node) and each.op == "call_function"), node
            )
        if error.__cause__ is None or error.__cause__ in seen:
            return summary(error), node
        error = error.__cause__
        seen.add(error)
