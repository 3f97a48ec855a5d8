"""bitsandbytes, through transformers' `BitsAndBytesConfig` or by its own layers."""

HOOKS = {
    "bitsandbytes": f"{__name__}.direct_use:watch_layers",
    "transformers.utils.quantization_config": f"{__name__}.loading:wrap_config",
    "transformers.integrations.bitsandbytes": f"{__name__}.loading:wrap_weight_loaders",
    "transformers.quantizers.quantizer_bnb_4bit": f"{__name__}.loading:wrap_4bit_quantizer",
    "transformers.quantizers.quantizer_bnb_8bit": f"{__name__}.loading:wrap_8bit_quantizer",
}
READERS = {"bitsandbytes": f"{__name__}.library:Bitsandbytes"}
