"""Edits for the eager mode of `torch.ao.quantization`."""
