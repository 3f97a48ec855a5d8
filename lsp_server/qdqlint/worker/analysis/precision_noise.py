"""Measures how much of a half-precision model's output is the noise of its own arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from qdqlint.report.precision_noise import PrecisionNoise
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.batch_outputs import BatchOutputs
from qdqlint.worker.compare.model_pair import Call, PassHook
from qdqlint.worker.compare.tensors import Batch, is_dense, torch_name
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import float_pass

_HALF = (torch.bfloat16, torch.float16)
_STRIDE = 101
_ONE_UNIT = 0.6
"""This part of `eps` rounds to one unit in the last place, whatever the mantissa."""


class _Nudging(PassHook):
    """Moves a hundredth of each layer's 16-bit values by a unit in the last place."""

    dtype: torch.dtype | None = None

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        if output.dtype not in _HALF or not is_dense(output):
            return output
        self.dtype, nudged = output.dtype, output.clone(memory_format=torch.contiguous_format)
        chosen = nudged.view(-1)[::_STRIDE]
        chosen.copy_(chosen.float() * (1 + _ONE_UNIT * torch.finfo(output.dtype).eps))
        return torch.empty_like(output).copy_(nudged)


def precision_noise(captured: CapturedConversion, batch: Batch) -> PrecisionNoise | None:
    """None for a model that computes in float32, which costs no pass."""
    if not (batch.autocast or any(each.dtype in _HALF for each in captured.quantized.parameters())):
        return None
    models, hook = captured.models, _Nudging()
    nudged = float_pass(models, batch, 0, hook, gradients=False)
    if not hook.dtype:
        return None
    reference = float_pass(models, batch, 0, PassHook(), gradients=False)
    output = BatchOutputs.of(reference, nudged, Tokens(models.signature, batch)).sums.output()
    if not output.total or output.total.is_non_finite:
        return None
    return PrecisionNoise(torch_name(hook.dtype), output.total.sqnr_db, output.kl_divergence)
