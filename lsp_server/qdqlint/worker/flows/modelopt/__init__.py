"""NVIDIA Model Optimizer's `quantize`, and the functions that change its result."""

HOOKS = {
    "modelopt.torch.quantization.model_quant": f"{__name__}.hooks:wrap_quantize",
    "modelopt.torch.quantization.conversion": f"{__name__}.hooks:wrap_setters",
    "modelopt.torch.quantization.compress": f"{__name__}.hooks:wrap_compress",
    "modelopt.torch.export.unified_export_hf": f"{__name__}.hooks:wrap_export",
}
READERS = {"modelopt.torch.quantization": f"{__name__}.hooks:ModelOpt"}
