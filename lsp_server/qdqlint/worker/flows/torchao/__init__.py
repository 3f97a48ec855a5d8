"""torchao's `quantize_`, called by the script or by transformers' `from_pretrained`."""
