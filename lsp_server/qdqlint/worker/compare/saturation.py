"""Whether this CPU's integer kernels saturate.

Without VNNI, x86 kernels add two 8-bit products in 16 bits, which overflows unless activations have 7 bits.
"""

from __future__ import annotations

import torch

_CHANNELS = 64


def kernels_saturate() -> bool:
    """Gives the current engine the largest products, and checks their sum."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm", "onednn"):
        return False
    ops, ones = torch.ops.quantized, torch.ones(_CHANNELS, _CHANNELS, 1, 1, dtype=torch.float32, device="cpu")

    def operands(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.quantize_per_tensor(values, 1 / 255, 0, torch.quint8)
        return x, torch.quantize_per_tensor(values, 1 / 127, 0, torch.qint8)

    (image, filters), (rows, matrix) = operands(ones), operands(ones.flatten(1))
    sums = (
        ops.conv2d(image, ops.conv2d_prepack(filters, None, [1, 1], [0, 0], [1, 1], 1), 1.0, 0),
        ops.linear(rows, ops.linear_prepack(matrix, None), 1.0, 0),
    )
    return any(each.dequantize().min() < _CHANNELS - 1 for each in sums)
