"""Impact against brute force, under torchao's quantize_: python -m benchmarks.torchao_impact"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable, Sequence

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

from benchmarks.pretrained import distilbert, flan_t5, smollm2
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.conversion import conversion_of
from qdqlint.worker.flows.in_place.overrides import QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot
from qdqlint.worker.flows.torchao.hooks import Torchao

Loss = Callable[[nn.Module], float]
"""Of a model against the float one, in plain torch."""

INT4 = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
CONFIGS = {"int4 weight-only, groups of 32": INT4, "int8 dynamic": Int8DynamicActivationInt8WeightConfig()}
LANGUAGE_MODELS = {"smollm2": smollm2, "flan_t5": flan_t5}


def squared_error_from(model: nn.Module, batches: Sequence[Batch]) -> Loss:
    def run(each: nn.Module) -> Tensor:
        return torch.cat([each(*batch.args) for batch in batches]).double()

    reference = run(model)
    return lambda other: (run(other) - reference).square().sum().item()


def divergence_from(model: nn.Module, batches: Sequence[Batch]) -> Loss:
    def real(inputs: dict[str, Tensor]) -> Tensor:
        return inputs["labels"] != -100 if "labels" in inputs else inputs["attention_mask"].bool()

    def run(each: nn.Module) -> Tensor:
        logits = torch.cat([each(**batch.kwargs).logits[real(batch.kwargs)] for batch in batches])
        return logits.double().log_softmax(1)

    reference = run(model)
    return lambda other: nn.functional.kl_div(
        run(other), reference, reduction="batchmean", log_target=True
    ).item()


def is_quantized(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear) and name != "lm_head"


def brute_force(model: nn.Module, config: object, loss: Loss) -> dict[str, float]:
    """The loss with one layer quantized at a time. Nothing here comes from qdqlint."""
    losses = {}
    for name, layer in list(model.named_modules()):
        if is_quantized(layer, name):
            quantize_(quantized := copy.deepcopy(layer), config)
            model.set_submodule(name, quantized)
            losses[name] = loss(model)
            model.set_submodule(name, layer)
    return losses


@torch.enable_grad()
def measured(model: nn.Module, config: object, batches: Sequence[Batch]) -> Measurement:
    """Quantizes `model`, and compares it with what it was."""
    snapshot = ModelSnapshot(model, by_value=False)
    quantize_(model, config, is_quantized)
    call = QuantizeCall("quantize_", None, None, overrides=(), changed=snapshot.keep_changes())
    models = conversion_of(Torchao(), model, [("", call)], BatchStore()).models
    measurement = Measurement(models, len(batches))
    for batch in batches:
        measurement.add(batch)
    measurement.confirm(batches)
    return measurement


def against_brute_force(
    model: nn.Module, config: object, batches: Sequence[Batch], loss: Loss
) -> tuple[Measurement, list[str]]:
    """Quantizes `model`. The cells are the count of layers, three correlations, and two times."""
    start = time.process_time()
    truth = brute_force(model, config, loss)
    middle = time.process_time()
    measurement = measured(model, config, batches)
    end = time.process_time()
    layers = [layer for layer in measurement.layers() if layer.fqn in truth]
    scores = [(-layer.local_sqnr_db, -layer.alone_sqnr_db, layer.impact) for layer in layers]
    losses = [truth[layer.fqn] for layer in layers]
    agreements = (f"{spearmanr(losses, each).statistic:.3f}" for each in zip(*scores, strict=True))
    return measurement, [str(len(truth)), *agreements, f"{middle - start:.1f} s", f"{end - middle:.1f} s"]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), ["distilbert", *LANGUAGE_MODELS]
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(known)}; all by default")
    names = parser.parse_args().models or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown model {unknown[0]}")
    torch.set_num_threads(1)
    columns = ["model", "layers", "local SQNR", "squared error", "impact", "brute force", "whole comparison"]
    print_row(*columns, "KL", "KL in plain torch")
    print_row(*["---"] * (len(columns) + 2))
    for title, config in CONFIGS.items() if "distilbert" in names else ():
        model, inputs = distilbert()
        batches = list(map(Batch, inputs))
        _, cells = against_brute_force(model.eval(), config, batches, squared_error_from(model, batches))
        print_row(f"distilbert, {title}", *cells, "–", "–")
    for name in filter(LANGUAGE_MODELS.__contains__, names):
        model, inputs = LANGUAGE_MODELS[name]()
        batches = list(map(Batch.of, inputs))
        loss = divergence_from(model.eval(), batches)
        measurement, cells = against_brute_force(model, INT4, batches, loss)
        print_row(name, *cells, f"{measurement.output().kl_divergence:.5f}", f"{loss(model):.5f}")


if __name__ == "__main__":
    main()
