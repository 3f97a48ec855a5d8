"""Arm's Ethos-U backend."""

from __future__ import annotations

import csv
import importlib.util
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qdqlint.report.lowering import Estimate, LayerEstimate, OpOrigin
from qdqlint.worker.backends.delegates.backend import PartitionDetails, specs_of
from qdqlint.worker.backends.delegates.tosa import INSTALL_ARM_TOOLS, CompiledFromTosa
from qdqlint.worker.backends.isolation import NativeError, isolated
from qdqlint.worker.backends.layer_map import LayerMap

_SIMULATORS = {
    "u55": "FVP_Corstone_SSE-300_Ethos-U55",
    "u65": "FVP_Corstone_SSE-300_Ethos-U65",
    "u85": "FVP_Corstone_SSE-320",
}
_AREAS = {
    "sram": "SRAM",
    "dram": "DRAM",
    "on_chip_flash": "on-chip flash",
    "off_chip_flash": "off-chip flash",
}


class EthosU(CompiledFromTosa):
    """Arm's NPUs, whose compiler Vela also estimates cycles and memory."""

    compiler = "ethosu.backend", "EthosUBackend._compile_tosa_flatbuffer"

    def missing_compiler(self) -> str | None:
        return None if importlib.util.find_spec("ethosu") else f"Vela is not installed: {INSTALL_ARM_TOOLS}"

    def cannot_run_serialized(self, target: str) -> str:
        simulator = next((tool for core, tool in _SIMULATORS.items() if core in target), "a Corstone FVP")
        state = "qdqlint does not drive" if shutil.which(simulator) else "is not installed"
        return f"An Ethos-U program runs only on the NPU or on the simulator {simulator}, which {state}."

    def inspect(self, partition: Any, layer_map: LayerMap, estimates: bool, files: bool) -> PartitionDetails:
        details = super().inspect(partition, layer_map, estimates, files)
        if estimates:
            flatbuffer, nodes = self.tosa_of(partition)
            flags = specs_of(partition)["compile_flags"].decode().split()
            layers = {name: layer_map.of(node) for name, node in nodes.items()}
            try:
                details.estimate, made = isolated(lambda: _run_vela(flatbuffer, flags, layers))
                details.files = made | details.files
            except NativeError as error:
                details.notes.append(f"Vela gave no estimates: {error}")
        return details


def _run_vela(
    flatbuffer: bytes, flags: Sequence[str], by_tensor: Mapping[str, OpOrigin]
) -> tuple[Estimate, dict[str, bytes]]:
    """Vela reports on layers only when asked, so we compile again. `by_tensor` gives each tensor's layer."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "out.tosa").write_bytes(flatbuffer)
        arguments = [*flags, "--verbose-performance", f"--output-dir={folder}", str(folder / "out.tosa")]
        importlib.import_module("ethosu.vela.vela").main(arguments)
        (summary,) = folder.glob("out_summary_*.csv")
        per_layer = folder / "out_per-layer.csv"
        with importlib.import_module("numpy").load(folder / "out_vela.npz") as compiled:
            files = {".command-stream.bin": compiled["cmd_data"].tobytes()}
        files[".vela-summary.csv"] = summary.read_bytes()
        if per_layer.exists():
            files[".vela-layers.csv"] = per_layer.read_bytes()
    layers = _layers(_rows(files.get(".vela-layers.csv", b"")), by_tensor)
    return _estimate(_rows(files[".vela-summary.csv"])[0], layers), files


def _rows(table: bytes) -> list[dict[str, str]]:
    return list(csv.DictReader(table.decode().splitlines()))


def _whole(text: str) -> int:
    return round(float(text))


def _estimate(row: Mapping[str, str], layers: tuple[LayerEstimate, ...]) -> Estimate:
    used = {name: round(float(row.get(f"{area}_memory_used", 0)) * 1024) for area, name in _AREAS.items()}
    return Estimate(
        row["accelerator_configuration"],
        row["system_config"],
        row["memory_mode"],
        cycles=_whole(row["cycles_total"]),
        npu_cycles=_whole(row["cycles_npu"]),
        inference_time_s=float(row["inference_time"]),
        macs=_whole(row["nn_macs"]),
        memory_bytes={name: size for name, size in used.items() if size},
        layers=layers,
    )


def _layers(
    rows: Sequence[Mapping[str, str]], by_tensor: Mapping[str, OpOrigin]
) -> tuple[LayerEstimate, ...]:
    layers, site = [], None
    for row in reversed(rows):
        site = by_tensor.get(row["Name"], site)  # A tensor of Vela's own prepares the operation after it.
        cycles, sram_bytes, macs = (_whole(row[key]) for key in ("Op Cycles", "Staging Usage", "MAC Count"))
        layers.append(LayerEstimate(row["Name"], row["Original Operator"], cycles, sram_bytes, macs, site))
    return tuple(reversed(layers))
