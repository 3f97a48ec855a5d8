"""llm-compressor's `oneshot`, and checkpoints in the format of compressed-tensors."""

HOOKS = {"llmcompressor.entrypoints.oneshot": f"{__name__}.hooks:wrap_oneshot"}
READERS = {"compressed_tensors": f"{__name__}.library:LlmCompressor"}
