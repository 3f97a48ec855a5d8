"""Impact against brute force on pretrained models: python -m benchmarks.impact [MODEL...]"""

from __future__ import annotations

import argparse
import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from scipy.stats import spearmanr
from torch import Tensor, fx, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.brute_force import LayerKey, output_errors
from benchmarks.pretrained import WORKLOADS
from qdqlint.report import Layer
from qdqlint.worker.compare.impact import Impact
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import NoiseTrace, float_pass
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, observers_by_node
from qdqlint.worker.flows.pt2e.conversion import Pt2ePreparation, conversion_of

_COLUMNS = (
    *("model", "layers", "local SQNR", "probes", "confirmed"),
    *("brute force", "probes' time", "with confirmation", "whole comparison"),
)


@torch.no_grad()
def quantize(model: nn.Module, batches: Sequence[tuple[Tensor, ...]]) -> tuple[fx.GraphModule, ModelPair]:
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
    exported = torch.export.export(model.eval(), batches[0]).module()
    preparation = Pt2ePreparation(exported, quantizer)
    prepared = prepare_pt2e(exported, quantizer)
    for batch in batches:
        prepared(*batch)
    observers = observers_by_node(prepared)
    converted = convert_pt2e(prepared, fold_quantize=False)
    return converted, conversion_of(SwitchableGraph(converted, observers), preparation, converted).models


def agreement(truth: dict[LayerKey, float], layers: Sequence[Layer], scores: Sequence[float | None]) -> str:
    """Over the layers of the brute force. One that qdqlint gives no score counts as harmless."""
    scored, seen = dict.fromkeys(truth, 0.0), Counter()
    for layer, score in zip(layers, scores, strict=True):
        if layer.weight_qparams or layer.output_qparams:
            key = layer.module, layer.op, seen[layer.module, layer.op]
            seen[key[:2]] += 1
            if key in truth:
                scored[key] = score or 0.0
    true_top, top = (set(sorted(each, key=each.get)[-10:]) for each in (truth, scored))
    return f"{spearmanr(list(truth.values()), list(scored.values())).statistic:.3f}, {len(true_top & top)}"


def table_row(name: str) -> list[str]:
    cpu_s: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(part: str) -> Iterator[None]:
        start = time.process_time()
        yield
        cpu_s[part] = time.process_time() - start

    model, inputs = WORKLOADS[name]()
    converted, models = quantize(model, inputs)
    batches = [Batch(arguments) for arguments in inputs]
    with timed("brute force"):
        truth = output_errors(converted, inputs)

    # First, so that it pays for rounding the weights.
    with timed("probes"):
        impact = Impact(models.layers)
        for seed, batch in enumerate(batches):
            trace = NoiseTrace()
            outputs = float_pass(models, batch, seed, trace, gradients=True)
            impact.add(trace.noises, Probes(outputs, len(batches), seed), seed)
    del trace, outputs

    with timed("comparison"):
        measurement = Measurement(models, len(batches))
        for batch in batches:
            measurement.add(batch)
    with timed("confirmation"):
        measurement.confirm(batches)
    layers = measurement.layers()
    times_s = cpu_s["probes"], *(cpu_s[part] + cpu_s["confirmation"] for part in ("probes", "comparison"))

    rankings = (
        [layer.local and 10 ** (-layer.local.sqnr_db / 10) for layer in layers],
        impact.shares(len(layers)),
        [layer.impact for layer in layers],
    )
    return [
        name,
        str(len(truth)),
        *(agreement(truth, layers, scores) for scores in rankings),
        f"{cpu_s['brute force']:.1f} s",
        *(f"{time_s / cpu_s['brute force']:.0%}" for time_s in times_s),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    names = parser.parse_args().models or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"unknown model {unknown[0]}")
    torch.set_num_threads(1)
    print("|", " | ".join(_COLUMNS), "|")
    print("|---" * len(_COLUMNS) + "|")
    for name in names:
        print("|", " | ".join(table_row(name)), "|", flush=True)


if __name__ == "__main__":
    main()
