"""Eager mode: `prepare`, `convert` and `quantize_dynamic`, which swap modules for quantized ones."""

HOOKS = {
    "torch": f"{__name__}.hooks:wrap_entry_points",
}
