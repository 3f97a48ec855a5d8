"""torchao's `quantize_`, called by the script or by transformers' `from_pretrained`."""

HOOKS = {
    "torchao.quantization.quant_api": f"{__name__}.hooks:wrap_quantize",
    "transformers.utils.quantization_config": f"{__name__}.loading:wrap_config",
    "transformers.integrations.torchao": f"{__name__}.loading:wrap_weight_loader",
    "transformers.quantizers.quantizer_torchao": f"{__name__}.loading:wrap_quantizer",
}
