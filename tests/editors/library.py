"""A script whose model a library builds, so that it gets an outline."""

LIBRARY_SCRIPT = """
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.ops import MLP

model, batch = MLP(16, [32, 4]).eval(), torch.randn(8, 16)
quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, (batch,)).module(), quantizer)
prepared(batch)
quantized = convert_pt2e(prepared)
"""
