"""Vela's estimates. It reports on layers only when asked, so we run it a second time."""

from __future__ import annotations

import csv
import importlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from qdqlint.report.lowering import Estimate, LayerEstimate, Site

_AREAS = {
    "sram": "SRAM",
    "dram": "DRAM",
    "on_chip_flash": "on-chip flash",
    "off_chip_flash": "off-chip flash",
}


def compile_again(
    flatbuffer: bytes, flags: Sequence[str], by_tensor: Mapping[str, Site]
) -> tuple[Estimate, dict[str, bytes]]:
    """Returns the estimate and Vela's files. `by_tensor` gives the layer behind each TOSA tensor."""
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
        layers: tuple[LayerEstimate, ...] = ()
        if per_layer.exists():
            files[".vela-layers.csv"] = per_layer.read_bytes()
            layers = _layers(_rows(per_layer), by_tensor)
        return _estimate(_rows(summary)[0], layers), files


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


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


def _layers(rows: Sequence[Mapping[str, str]], by_tensor: Mapping[str, Site]) -> tuple[LayerEstimate, ...]:
    layers, site = [], None
    for row in reversed(rows):
        site = by_tensor.get(row["Name"], site)  # A tensor of Vela's own prepares the operation after it.
        cycles, sram_bytes, macs = (_whole(row[key]) for key in ("Op Cycles", "Staging Usage", "MAC Count"))
        layers.append(LayerEstimate(row["Name"], row["Original Operator"], cycles, sram_bytes, macs, site))
    return tuple(reversed(layers))
