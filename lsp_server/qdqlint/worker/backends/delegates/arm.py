"""TOSA, and the two backends that are compiled from it: Ethos-U and VGF."""

from __future__ import annotations

import importlib
import importlib.util
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from qdqlint.worker import capture
from qdqlint.worker.backends import runtime
from qdqlint.worker.backends.delegates import tosa, vela
from qdqlint.worker.backends.delegates.backend import Backend, PartitionDetails, specs_of
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.capture.patching import when_imported, wrap_if_present

_ARM = "executorch.backends.arm"
_INSTALL_ETHOS_U = "pip install 'executorch[ethos-u]'"
_SIMULATORS = {
    "u55": "FVP_Corstone_SSE-300_Ethos-U55",
    "u65": "FVP_Corstone_SSE-300_Ethos-U65",
    "u85": "FVP_Corstone_SSE-320",
}


@dataclass(frozen=True)
class _TosaGraph:
    flatbuffer: bytes
    nodes: dict[str, Node]
    """By the names of the TOSA tensors that they make."""


class _Compilations:
    """The TOSA behind each binary that the run has compiled, which a partition does not keep."""

    def __init__(self) -> None:
        self.latest_nodes: dict[str, Node] = {}
        self.by_binary: dict[bytes, _TosaGraph] = {}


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
            message = f"The TOSA reference model is not installed ({error}): {_INSTALL_ETHOS_U}"
            raise UnavailableError(message) from None
        spec = runner.TosaSpecification.create_from_string(specs_of(partition)["tosa_spec"].decode())
        flatbuffer, program = self._graph(partition).flatbuffer, Program.of_export(partition.original_module)

        def execute(leaves: Leaves) -> Leaves:
            given = zip(leaves, program.inputs, strict=True)
            inputs = [runtime.laid_out(leaf, node) for leaf, node in given if node.users]
            return list(runner.run_tosa_graph(flatbuffer, spec, inputs, program.graph.output_node()))

        return execute

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        flatbuffer = self._graph(partition).flatbuffer
        details = PartitionDetails(*tosa.contents(flatbuffer))
        if files:
            details.files[".tosa"] = flatbuffer
            try:
                details.files[".tosa.json"] = isolated(partial(tosa.as_json, flatbuffer))
            except NativeError as error:
                details.notes.append(f"`flatc` could not write the TOSA as JSON: {error}")
        return details

    def _graph(self, partition: Any) -> _TosaGraph:
        return _TosaGraph(bytes(partition.processed_bytes), {})


class _CompiledFromTosa(Tosa):
    """Partitions that a PC cannot run, so the TOSA that they were compiled from stands in for them."""

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        if estimates:
            note = "the `lowered` stage is compared on the TOSA that it was compiled from."
            details.notes.insert(0, f"The {self.name} program was compiled, but not executed: {note}")
        return details

    def _graph(self, partition: Any) -> _TosaGraph:
        if graph := capture.state().part(_Compilations).by_binary.get(bytes(partition.processed_bytes)):
            return graph
        raise UnavailableError(f"This executorch does not show the TOSA that {self.name} is compiled from.")


class EthosU(_CompiledFromTosa):
    """Arm's NPUs, whose compiler Vela also estimates cycles and memory."""

    def install(self) -> None:
        _wrap_on_import("ethosu.backend", "EthosUBackend._compile_tosa_flatbuffer", _compiling)

    def missing_compiler(self) -> str | None:
        return None if importlib.util.find_spec("ethosu") else f"Vela is not installed: {_INSTALL_ETHOS_U}"

    def cannot_run_serialized(self, target: str) -> str:
        simulator = next((tool for core, tool in _SIMULATORS.items() if core in target), "a Corstone FVP")
        state = "qdqlint does not drive" if shutil.which(simulator) else "is not installed"
        return f"An Ethos-U program runs only on the NPU or on the simulator {simulator}, which {state}."

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        if estimates:
            graph, flags = self._graph(partition), specs_of(partition)["compile_flags"].decode().split()
            layers = {name: layer_map.of(node) for name, node in graph.nodes.items()}
            try:
                details.estimate, made = isolated(lambda: vela.compile_again(graph.flatbuffer, flags, layers))
                details.files = made | details.files
            except NativeError as error:
                details.notes.append(f"Vela gave no estimates: {error}")
        return details


class Vgf(_CompiledFromTosa):
    """Arm's graph format for Vulkan."""

    def install(self) -> None:
        _wrap_on_import("vgf.backend", "VgfBackend._compile_tosa_flatbuffer", _compiling)

    def missing_compiler(self) -> str | None:
        if importlib.import_module(f"{_ARM}.vgf.model_converter").find_model_converter_binary():
            return None
        return "Arm's `model-converter` is not on the PATH: pip install 'executorch[vgf]'"

    def cannot_run_serialized(self, target: str) -> str:
        return (
            "A VGF program runs only on a Vulkan driver with the ML extensions, or on the ML emulation "
            "layer for Vulkan, in a runner that is built for it."
        )

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        details.files[".vgf"] = bytes(partition.processed_bytes)
        return details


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
    seen.by_binary[binary] = _TosaGraph(bytes(tosa_flatbuffer), dict(seen.latest_nodes))
    return compiled
