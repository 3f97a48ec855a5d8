"""NVIDIA Model Optimizer's `quantize`."""

HOOKS: dict[str, str] = {}
