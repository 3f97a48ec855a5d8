"""llm-compressor's `oneshot`, and checkpoints in the format of compressed-tensors."""

HOOKS = {
    "llmcompressor.entrypoints.oneshot": f"{__name__}.hooks:wrap_oneshot",
    "transformers.quantizers.quantizer_compressed_tensors": f"{__name__}.loading:wrap_quantizer",
}
READERS = {"compressed_tensors": f"{__name__}.library:LlmCompressor"}
