"""Finds out whether a language model predicts the next token, where the model does not say."""

from __future__ import annotations

from torch import Tensor

from qdqlint.worker.compare.model_pair import ModelPair, PassHook
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import float_pass

_ROUNDING = 1e-3
"""Earlier positions may change by this part of what later ones do, as when experts get other batches."""


def is_causal(models: ModelPair, batch: Batch, seed: int, name: str, logits: Tensor) -> bool | None:
    """Whether another token changes the `logits` after it, and none before. None if the batch cannot tell."""
    batch = batch.cloned()
    tokens = Tokens(models.signature, batch)
    if tokens.ids is None or logits.dim() != 3 or logits.shape[:2] != tokens.ids.shape:
        return None
    real = logits[0].isfinite().any(1).nonzero().flatten().tolist()
    if len(real) < 3:
        return None
    middle = len(real) // 2
    tokens.ids[0, real[middle]] = (tokens.ids[0, real[middle]] - 1).abs()
    changed = float_pass(models, batch, seed, PassHook(), gradients=False)[name]
    change = (changed[0, real] - logits.detach()[0, real]).float().nan_to_num(0, 0, 0)
    return energy(change[:middle]) < _ROUNDING * energy(change[middle + 1 :])
