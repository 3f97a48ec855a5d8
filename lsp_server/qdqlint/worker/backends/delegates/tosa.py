"""Arm's TOSA backend, and the base of those that are compiled from TOSA."""

from __future__ import annotations

import importlib
import importlib.resources
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch.fx import Node

from qdqlint.worker import capture
from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.delegates.backend import Backend, PartitionDetails, specs_of
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.capture.patching import when_imported, wrap_if_present

_ARM = "executorch.backends.arm"
INSTALL_ARM_TOOLS = "pip install 'executorch[ethos-u]'"


class _Compilations:
    """The TOSA behind each binary that the run has compiled, which a partition does not keep."""

    def __init__(self) -> None:
        self.latest_nodes: dict[str, Node] = {}
        """The nodes of the latest graph, by the names of the TOSA tensors that they make."""
        self.by_binary: dict[bytes, tuple[bytes, dict[str, Node]]] = {}


class Tosa(Backend):
    """Partitions that are TOSA flatbuffers, and run on TOSA's reference model."""

    runs_on = "the TOSA reference model"

    def install(self) -> None:
        _wrap_on_import("tosa.backend", "TOSABackend._preprocess", _starting_graph)
        _wrap_on_import("tosa.backend", "process_call_function", _serializing_node)

    def before_relowering(self) -> None:
        """It would overwrite the files of `dump_intermediate_artifacts_to`."""
        _wrap_on_import("common.arm_compile_spec", "ArmCompileSpec._get_intermediate_path", lambda *_: None)

    def target(self, compile_specs: Mapping[str, bytes]) -> str:
        return (compile_specs.get("target") or compile_specs.get("tosa_spec", b"")).decode()

    def cannot_run_serialized(self, target: str) -> str:
        return "The ExecuTorch runtime has no TOSA backend."

    def load(self, partition: Any) -> Callable[[Leaves], Leaves]:
        try:
            importlib.import_module("tosa_reference_model")
            runner = importlib.import_module(f"{_ARM}.test.runner_utils")
        except ImportError as error:
            message = f"The TOSA reference model is not installed ({error}): {INSTALL_ARM_TOOLS}"
            raise UnavailableError(message) from None
        spec = runner.TosaSpecification.create_from_string(specs_of(partition)["tosa_spec"].decode())
        flatbuffer, _ = self.tosa_of(partition)
        program = Program.of_export(partition.original_module)

        def execute(leaves: Leaves) -> Leaves:
            given = zip(leaves, program.inputs, strict=True)
            inputs = [runtime.laid_out(leaf, node) for leaf, node in given if node.users]
            return list(runner.run_tosa_graph(flatbuffer, spec, inputs, program.graph.output_node()))

        return execute

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        flatbuffer, _ = self.tosa_of(partition)
        details = PartitionDetails(*_contents(flatbuffer))
        if files:
            details.files[".tosa"] = flatbuffer
            try:
                details.files[".tosa.json"] = isolated(partial(_as_json, flatbuffer))
            except NativeError as error:
                details.notes.append(f"`flatc` could not write the TOSA as JSON: {error}")
        return details

    def tosa_of(self, partition: Any) -> tuple[bytes, dict[str, Node]]:
        """Its flatbuffer, and for a compiled one the node behind each TOSA tensor."""
        return bytes(partition.processed_bytes), {}


class CompiledFromTosa(Tosa):
    """Partitions that a PC cannot run, so the TOSA that they were compiled from stands in for them."""

    compiler: ClassVar[tuple[str, str]]
    """The module under `executorch.backends.arm`, and the function in it that is given the flatbuffer."""

    def install(self) -> None:
        _wrap_on_import(*self.compiler, _compiling)

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        if estimates:
            note = "the `lowered` stage is compared on the TOSA that it was compiled from."
            details.notes.insert(0, f"The {self.name} program was compiled, but not executed: {note}")
        return details

    def tosa_of(self, partition: Any) -> tuple[bytes, dict[str, Node]]:
        if graph := capture.state().part(_Compilations).by_binary.get(bytes(partition.processed_bytes)):
            return graph
        raise UnavailableError(f"This executorch does not show the TOSA that {self.name} is compiled from.")


def _wrap_on_import(module: str, name: str, around: Callable[..., Any]) -> None:
    when_imported(f"{_ARM}.{module}", lambda imported: wrap_if_present(imported, name, around))


def _starting_graph(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    capture.state().part(_Compilations).latest_nodes.clear()
    return real(*args, **kwargs)


def _serializing_node(real: Callable[..., Any], node: Node, *args: Any, **kwargs: Any) -> Any:
    capture.state().part(_Compilations).latest_nodes[node.name] = node
    return real(node, *args, **kwargs)


def _compiling(real: Callable[..., Any], tosa_flatbuffer: bytes, *args: Any, **kwargs: Any) -> Any:
    compiled, seen = real(tosa_flatbuffer, *args, **kwargs), capture.state().part(_Compilations)
    binary = bytes(getattr(compiled, "processed_bytes", compiled))
    seen.by_binary[binary] = bytes(tosa_flatbuffer), dict(seen.latest_nodes)
    return compiled


def _contents(flatbuffer: bytes) -> tuple[list[str], list[str]]:
    """The name of each operator, and the dtype of each tensor."""
    blocks = [block for region in _items(_root(flatbuffer), "Regions") for block in _items(region, "Blocks")]
    operators, dtypes = _names("Op"), _names("DType")
    return (
        [operators[operator.Op()] for block in blocks for operator in _items(block, "Operators")],
        [dtypes[tensor.Type()] for block in blocks for tensor in _items(block, "Tensors")],
    )


def _as_json(flatbuffer: bytes) -> bytes:
    version = _root(flatbuffer).Version()
    schemas = importlib.resources.files(f"{_ARM}.tosa.schemas")
    schema = schemas / f"tosa_{version._Major()}.{version._Minor()}.fbs"
    run_flatc = importlib.import_module("executorch.exir._serialize._flatbuffer")._run_flatc
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.tosa")
        graph.write_bytes(flatbuffer)
        run_flatc(["--json", "--strict-json", "--raw-binary", "-o", folder, str(schema), "--", str(graph)])
        return graph.with_suffix(".json").read_bytes()


def _generated(name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"tosa.{name}"), name)
    except ImportError as error:
        raise UnavailableError(f"The TOSA is not counted, since `tosa-tools` is missing: {error}") from None


def _root(flatbuffer: bytes) -> Any:
    return _generated("TosaGraph").GetRootAs(flatbuffer)


def _names(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(_generated(enum)).items() if name.isupper()}


def _items(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(index) for index in range(getattr(table, f"{vector}Length")())]
