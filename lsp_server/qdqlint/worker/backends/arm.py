"""TOSA, and the two backends that are compiled from it: Ethos-U and VGF."""

from __future__ import annotations

import importlib
import importlib.util
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch.fx import Node

from qdqlint.worker.backends import runtime, tosa, vela
from qdqlint.worker.backends.backend import Contents, specs_of
from qdqlint.worker.backends.isolation import NativeError, UnavailableError, isolated
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.capture.patching import when_imported, wrap_if_present

_ARM = "executorch.backends.arm"
_SIMULATORS = {
    "u55": "FVP_Corstone_SSE-300_Ethos-U55",
    "u65": "FVP_Corstone_SSE-300_Ethos-U65",
    "u85": "FVP_Corstone_SSE-320",
}


@dataclass(frozen=True)
class _Source:
    flatbuffer: bytes
    nodes: dict[str, Node]
    """By the names of the TOSA tensors that they make."""


_serialized_nodes: dict[str, Node] = {}
_sources: dict[bytes, _Source] = {}
"""By the binary that was compiled from each."""


def install() -> None:
    def watch_serializer(module: ModuleType) -> None:
        wrap_if_present(module, "TOSABackend._preprocess", _starting_graph)
        wrap_if_present(module, "process_call_function", _serializing_node)

    def watch_compiler(backend: str, module: ModuleType) -> None:
        wrap_if_present(module, f"{backend}._compile_tosa_flatbuffer", _compiling)

    when_imported(f"{_ARM}.tosa.backend", watch_serializer)
    when_imported(f"{_ARM}.ethosu.backend", partial(watch_compiler, "EthosUBackend"))
    when_imported(f"{_ARM}.vgf.backend", partial(watch_compiler, "VgfBackend"))


def _starting_graph(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _serialized_nodes.clear()
    return real(*args, **kwargs)


def _serializing_node(real: Callable[..., Any], node: Node, *args: Any, **kwargs: Any) -> Any:
    _serialized_nodes[node.name] = node
    return real(node, *args, **kwargs)


def _compiling(real: Callable[..., Any], tosa_flatbuffer: bytes, *args: Any, **kwargs: Any) -> Any:
    compiled = real(tosa_flatbuffer, *args, **kwargs)
    binary = bytes(getattr(compiled, "processed_bytes", compiled))
    _sources[binary] = _Source(bytes(tosa_flatbuffer), dict(_serialized_nodes))
    return compiled


def write_no_artifacts() -> None:
    """Before a lowering of ours, which would overwrite the files of `dump_intermediate_artifacts_to`."""

    def forget_path(module: ModuleType) -> None:
        wrap_if_present(module, "ArmCompileSpec._get_intermediate_path", lambda real, spec: None)

    when_imported(f"{_ARM}.common.arm_compile_spec", forget_path)


@dataclass(frozen=True)
class Arm:
    name: str

    @property
    def runs_on(self) -> str:
        return "the TOSA reference model"

    def target(self, compile_specs: Mapping[str, bytes]) -> str:
        return (compile_specs.get("target") or compile_specs.get("tosa_spec", b"")).decode()

    def missing_compiler(self) -> str | None:
        if self.name == "Ethos-U" and not importlib.util.find_spec("ethosu"):
            return "Vela is not installed: pip install 'executorch[ethos-u]'"
        if (
            self.name == "VGF"
            and not importlib.import_module(f"{_ARM}.vgf.model_converter").find_model_converter_binary()
        ):
            return "Arm's `model-converter` is not on the PATH: pip install 'executorch[vgf]'"
        return None

    def cannot_run_serialized(self, target: str) -> str | None:
        if self.name == "TOSA":
            return "The ExecuTorch runtime has no TOSA backend."
        if self.name == "VGF":
            return (
                "A VGF program runs only on a Vulkan driver with the ML extensions, or on the ML emulation "
                "layer for Vulkan, in a runner that is built for it."
            )
        simulator = next((tool for core, tool in _SIMULATORS.items() if core in target), "a Corstone FVP")
        state = "qdqlint does not drive" if shutil.which(simulator) else "is not installed"
        return f"An Ethos-U program runs only on the NPU or on the simulator {simulator}, which {state}."

    def load(self, partition: Any) -> Callable[[Leaves], Leaves]:
        try:
            importlib.import_module("tosa_reference_model")
            runner = importlib.import_module(f"{_ARM}.test.runner_utils")
        except ImportError as error:
            message = (
                f"The TOSA reference model is not installed ({error}): pip install 'executorch[ethos-u]'"
            )
            raise UnavailableError(message) from None
        spec = runner.TosaSpecification.create_from_string(specs_of(partition)["tosa_spec"].decode())
        flatbuffer, program = self._source(partition).flatbuffer, Program.of_export(partition.original_module)

        def execute(leaves: Leaves) -> Leaves:
            given = zip(leaves, program.inputs, strict=True)
            inputs = [runtime.laid_out(leaf, node) for leaf, node in given if node.users]
            return list(runner.run_tosa_graph(flatbuffer, spec, inputs, program.graph.output_node()))

        return execute

    def _source(self, partition: Any) -> _Source:
        binary = bytes(partition.processed_bytes)
        if self.name == "TOSA":
            return _Source(binary, {})
        if binary not in _sources:
            raise UnavailableError(
                f"This executorch does not show the TOSA that {self.name} is compiled from."
            )
        return _sources[binary]

    def inspect(self, partition: Any, sites: Sites, estimates: bool, files: bool) -> Contents:
        source = self._source(partition)
        estimate, notes = None, []
        artifacts: dict[str, bytes] = {}
        if self.name != "TOSA" and estimates:
            notes.append(
                f"The {self.name} program was compiled, but not executed: "
                "the `lowered` stage is compared on the TOSA that it was compiled from."
            )
        if self.name == "Ethos-U" and estimates:
            flags = specs_of(partition)["compile_flags"].decode().split()
            places = {name: sites.of(node) for name, node in source.nodes.items()}
            try:
                estimate, artifacts = isolated(partial(vela.compile_again, source.flatbuffer, flags, places))
            except NativeError as error:
                notes.append(f"Vela gave no estimates: {error}")
        if files:
            artifacts[".tosa"] = source.flatbuffer
            if self.name == "VGF":
                artifacts[".vgf"] = bytes(partition.processed_bytes)
            try:
                artifacts[".tosa.json"] = isolated(partial(tosa.as_json, source.flatbuffer))
            except NativeError as error:
                notes.append(f"`flatc` could not write the TOSA as JSON: {error}")
        return Contents(*tosa.contents(source.flatbuffer), estimate, artifacts if files else {}, notes)


BACKENDS = {"TOSABackend": Arm("TOSA"), "EthosUBackend": Arm("Ethos-U"), "VgfBackend": Arm("VGF")}
