"""Torch's own quantized kernels, which both eager mode and FX end in."""
