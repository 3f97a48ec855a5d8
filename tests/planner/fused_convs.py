"""Half of the convolutions have a ReLU fused to them, for which XNNPACK has no dynamic kernel."""

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def conv():
    return nn.Conv2d(16, 16, 3, padding=1, bias=False)


torch.manual_seed(0)
model = nn.Sequential(conv(), nn.ReLU(), conv(), conv(), nn.ReLU(), conv()).eval()
data = [torch.randn(2, 16, 16, 16).cumsum(2).cumsum(3) * 8 for _ in range(4)]
quantizer = XNNPACKQuantizer()
quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, (data[0],)).module(), quantizer)
for x in data:
    prepared(x)
quantized = convert_pt2e(prepared)
with torch.no_grad():
    want, got = (torch.cat([each(x) for x in data]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
