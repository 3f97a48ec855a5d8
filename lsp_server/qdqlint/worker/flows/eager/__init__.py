"""Eager mode: `prepare`, `convert` and `quantize_dynamic`, which swap modules for quantized ones."""
