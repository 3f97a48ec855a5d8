"""Impact against brute force, on DistilBERT under torchao's quantize_: python -m benchmarks.torchao_impact"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

from benchmarks.pretrained import distilbert
from qdqlint.report import Layer
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.conversion import conversion_of
from qdqlint.worker.flows.in_place.overrides import QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot
from qdqlint.worker.flows.torchao.hooks import Torchao

Batches = Sequence[tuple[Tensor, ...]]

CONFIGS = {
    "int4 weight-only, groups of 32": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "int8 dynamic": Int8DynamicActivationInt8WeightConfig(),
}


@torch.no_grad()
def brute_force(model: nn.Module, config: object, batches: Batches) -> dict[str, float]:
    """The output error with one layer quantized at a time. Nothing here comes from qdqlint."""

    def run() -> Tensor:
        return torch.cat([model(*batch) for batch in batches]).double()

    reference, errors = run(), {}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            quantize_(quantized := copy.deepcopy(layer), config)
            model.set_submodule(name, quantized)
            errors[name] = (run() - reference).square().sum().item()
            model.set_submodule(name, layer)
    return errors


def measured(model: nn.Module, config: object, inputs: Batches) -> dict[str, Layer]:
    model = copy.deepcopy(model)
    snapshot = ModelSnapshot(model, by_value=False)
    quantize_(model, config)
    call = QuantizeCall("quantize_", None, None, overrides=(), changed=snapshot.keep_changes())
    measurement = Measurement(conversion_of(Torchao(), model, [("", call)], BatchStore()).models, len(inputs))
    batches = [Batch(arguments) for arguments in inputs]
    for batch in batches:
        measurement.add(batch)
    measurement.confirm(batches)
    return {layer.fqn: layer for layer in measurement.layers()}


def main() -> None:
    torch.set_num_threads(1)
    model, batches = distilbert()
    print(
        "| config | layers | Spearman of local SQNR | Spearman of impact | brute force | whole comparison |"
    )
    print("|---" * 6 + "|")
    for title, config in CONFIGS.items():
        start = time.process_time()
        truth = brute_force(model.eval(), config, batches)
        middle = time.process_time()
        layers = measured(model, config, batches)
        end = time.process_time()
        rankings = [-layers[name].local_sqnr_db for name in truth], [layers[name].impact for name in truth]
        agreements = (f"{spearmanr(list(truth.values()), scores).statistic:.3f}" for scores in rankings)
        row = [title, str(len(truth)), *agreements, f"{middle - start:.1f} s", f"{end - middle:.1f} s"]
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
