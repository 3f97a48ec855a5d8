"""Static int8 for a small image classifier, with PT2E."""

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)


def images(n):
    return F.interpolate(torch.rand(n, 3, 4, 4), size=16, mode="bilinear")


def normalize(batch):
    return (batch - 0.45) / 0.225


model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, stride=2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(16 * 49, 10),
).eval()
for layer in (model[0], model[2], model[5]):
    nn.init.kaiming_normal_(layer.weight)
calibration = [images(8) for _ in range(8)]
validation = [normalize(images(8)) for _ in range(4)]

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
for batch in calibration:
    prepared(batch)  # expect: calibration-mismatch
quantized = convert_pt2e(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in validation])
    got = torch.cat([quantized(batch) for batch in validation])
print(f"output SQNR {10 * torch.log10(want.pow(2).sum() / (want - got).pow(2).sum()):.2f} dB")
