"""Static int8 with FX for the onednn engine, on a CPU limited to AVX2."""

import os

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

torch.manual_seed(0)
torch.backends.quantized.engine = "onednn"


def images(n):
    return F.interpolate(torch.rand(n, 3, 4, 4), size=16, mode="bilinear")


model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 4, 1, bias=False),
).eval()
for conv in (model[0], model[2]):
    nn.init.uniform_(conv.weight, 0.03, 0.05)
batches = [images(8) for _ in range(4)]

prepared = prepare_fx(model, get_default_qconfig_mapping("onednn"), (batches[0],))
for batch in batches:
    prepared(batch)
quantized = convert_fx(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {10 * torch.log10(want.pow(2).sum() / (want - got).pow(2).sum()):.2f} dB")
