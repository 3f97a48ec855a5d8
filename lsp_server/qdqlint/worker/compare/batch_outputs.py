"""The comparison of both models' outputs for one batch, which several totals may take in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qdqlint.report.sample import Sample
from qdqlint.worker.compare.autocast import autocast_off
from qdqlint.worker.compare.causality import is_causal
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.tensors import Batch, Outputs, as_called
from qdqlint.worker.compare.tokens import Tokens

_ROUNDING = 1e-4


@dataclass(frozen=True)
class BatchOutputs:
    """It holds sums, and none of the tensors."""

    sums: OutputSums
    samples: list[Sample]

    @staticmethod
    @torch.no_grad()
    def of(reference: Outputs, quantized: Outputs, tokens: Tokens) -> BatchOutputs:
        sums = OutputSums()
        return BatchOutputs(sums, sums.add(reference, quantized, tokens))

    def is_like(self, other: BatchOutputs) -> bool:
        """Whether both have the same figures, apart from the order of their arithmetic."""
        ours, theirs = self._figures(), other._figures()
        return ours.keys() == theirs.keys() and all(
            math.isclose(ours[name], theirs[name], rel_tol=_ROUNDING) for name in ours
        )

    def _figures(self) -> dict[str, float]:
        total, predictions = self.sums.total, self.sums.predictions
        parts = {name: error.mse or 0.0 for name, error in self.sums.output().parts.items()}
        return {**parts, " signal": total.signal, " noise": total.noise, " targets": predictions.targets}


def compare_with_quantized(
    models: ModelPair,
    batch: Batch,
    seed: int,
    reference: Outputs,
    record: Callable[[int, Tensor], None] = lambda layer, output: None,
) -> BatchOutputs:
    """Runs the quantized model on the batch for which the float one gave `reference`."""
    tokens = Tokens(models.signature, batch)
    if models.signature.is_causal is None and (logits := tokens.logits_among(reference)):
        models.signature.is_causal = is_causal(models, batch, seed, logits, reference[logits])
    with torch.no_grad(), as_called(seed, batch):
        quantized = tokens.compared(models.run_quantized(batch, autocast_off()(record)))
    return BatchOutputs.of(reference, quantized, tokens)
