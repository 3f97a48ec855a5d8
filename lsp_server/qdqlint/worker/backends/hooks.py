"""Wraps ExecuTorch's entry points, and extends the record of each method that goes through them."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from qdqlint.report import Location
from qdqlint.report.lowering import StageName
from qdqlint.worker import capture
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.isolation import summary
from qdqlint.worker.backends.lowering_record import FailedCall, LoweringRecord, RejectionReasons
from qdqlint.worker.backends.program import Program, own_copy
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.graphs.exports import export_behind


class _Records(dict[str, LoweringRecord]):
    """By method. It is a fact about each `EdgeProgramManager`."""


class _LoweringCall:
    """One call by the script. `to_edge_transform_and_lower` makes calls of `to_backend` within it."""

    def __init__(self, listener: capture.Listener, records: _Records, stage: StageName) -> None:
        self.listener = listener
        self.location = user_location()
        self.earlier = list(records.values())
        self.records = _Records(records)
        self.stage = stage
        self.reasons: RejectionReasons = {}

    def change(self, method: str, **changes: Any) -> None:
        self.records[method] = dataclasses.replace(self.records[method], **changes)

    def reach(self, method: str, stage: StageName, manager: Any) -> None:
        with self.listener.guarded():
            self.records[method] = self.records[method].reaching(stage, manager, self.location)

    @contextlib.contextmanager
    def reported(self, activity: str) -> Iterator[None]:
        """Tells the run what the block has made of the records, also if it raises."""
        self.listener.progress(activity)
        calls = capture.state().part(_OpenCalls)
        calls.append(self)
        try:
            with capture.paused():
                yield
        except Exception as error:
            for method in self.records:
                self.change(method, failed_call=FailedCall(self.stage, self.location, *_root_cause(error)))
            self.listener.lowered(self.earlier, list(self.records.values()))
            raise
        finally:
            calls.pop()
        self.listener.lowered(self.earlier, list(self.records.values()))


class _OpenCalls(list[_LoweringCall]):
    """Those that have not returned yet, innermost last."""


def install() -> None:
    when_imported("executorch.exir.program._program", _wrap_entry_points)
    when_imported("executorch.exir.backend.utils", _wrap_reporters)


def _wrap_entry_points(module: ModuleType) -> None:
    capture.wrap_in_run(module, "to_edge", _entering)
    capture.wrap_in_run(module, "to_edge_transform_and_lower", _entering)
    wrap(module.EdgeProgramManager, "transform", _transforming)
    wrap(module.EdgeProgramManager, "to_backend", _partitioning)
    wrap(module.EdgeProgramManager, "to_executorch", _serializing)


def _wrap_reporters(module: ModuleType) -> None:
    wrap_if_present(module, "WhyNoPartition.__call__", _rejecting)
    wrap_if_present(module, "WhyNoPartitionReporter.report_reject", _rejecting)


def _rejecting(real: Callable[..., Any], reporter: Any, node: Any, reason: Any) -> Any:
    if (calls := capture.state().part(_OpenCalls)) and isinstance(node, Node):
        calls[-1].reasons.setdefault((node.name, nodes.lineage(node)), str(reason))
    return real(reporter, node, reason)


def _entering(
    listener: capture.Listener, real: Callable[..., Any], programs: Any, *args: Any, **kwargs: Any
) -> Any:
    call = _LoweringCall(listener, _Records(), "edge")
    with listener.guarded():
        for method, program in (programs if isinstance(programs, dict) else {"forward": programs}).items():
            if isinstance(program, ExportedProgram):
                call.records[method] = _record_of(method, program, call.location)
    with call.reported("Lowering"):
        manager = real(programs, *args, **kwargs)
        for method, record in call.records.items():
            if not record.partitioners:
                call.reach(method, "edge", manager)
        capture.state().remember(manager, call.records)
    return manager


def _record_of(method: str, program: ExportedProgram, location: Location | None) -> LoweringRecord:
    given = program.example_inputs
    example = list(map(own_copy, pytree.tree_leaves(given))) if given else None
    stage = Program.of_export(program, location).with_own_weights()
    export = export_behind(program.graph_module)
    return LoweringRecord(method, location, export, example, {"exported": stage})


def _continued(manager: Any, stage: StageName) -> _LoweringCall | None:
    listener, records = capture.listener(), capture.state().fact(manager, _Records)
    return _LoweringCall(listener, records, stage) if listener and records else None


def _transforming(real: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _continued(manager, "edge")
    if not call:
        return real(manager, *args, **kwargs)
    if any(record.partitioners for record in call.earlier):
        call.stage = "lowered"
    with call.reported("Lowering"):
        transformed = real(manager, *args, **kwargs)
        for method, record in call.records.items():  # Passes may also run on a partitioned program.
            call.reach(method, "lowered" if record.partitioners else "edge", transformed)
        capture.state().remember(transformed, call.records)
    return transformed


def _partitioning(real: Callable[..., Any], manager: Any, partitioner: Any) -> Any:
    own = _continued(manager, "lowered")
    call = own or next(reversed(capture.state().part(_OpenCalls)), None)
    if not call:
        return real(manager, partitioner)
    chosen = partitioner if isinstance(partitioner, dict) else dict.fromkeys(call.records, partitioner)
    methods = [method for method in call.records if method in chosen]
    with call.reported("Lowering") if own else contextlib.nullcontext():
        call.stage = "lowered"
        for method in methods:
            record = call.records[method]
            if "edge" not in record.stages:
                call.reach(method, "edge", manager)
            partitioners = (*record.partitioners, chosen[method])
            call.change(method, location=call.location, partitioners=partitioners)
        lowered = real(manager, partitioner)
        for method in methods:
            call.change(method, reasons=call.reasons | call.records[method].reasons)
            call.reach(method, "lowered", lowered)
        capture.state().remember(lowered, call.records)
    return lowered


def _serializing(real: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _continued(manager, "serialized")
    if not call:
        return real(manager, *args, **kwargs)
    with call.reported("Serializing"):
        for method in call.records:
            call.change(method, config=args[0] if args else kwargs.get("config"))
        serialized = real(manager, *args, **kwargs)
        for method in call.records:
            call.change(method, serialized=serialized)
            call.reach(method, "serialized", serialized)
    return serialized


def _root_cause(error: BaseException) -> tuple[str, Node | None]:
    """The innermost cause, since a pass manager wraps what a pass raises, and the node in its frames."""
    node, seen = None, {error}
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            held = (each for name in ("node", "n") if isinstance(each := frame.f_locals.get(name), Node))
            node = next((each for each in held if each.op == "call_function"), node)
        if error.__cause__ is None or error.__cause__ in seen:
            return summary(error), node
        error = error.__cause__
        seen.add(error)
