"""The dialect of torchao's `quantize_`, also as transformers calls it."""
