"""Eager static int8 for a small convolutional network."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)


def images(n):
    return F.interpolate(torch.rand(n, 3, 4, 4), size=16, mode="bilinear")


model = nn.Sequential(
    tq.QuantStub(),
    nn.Conv2d(3, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 4, 3, padding=1),
    tq.DeQuantStub(),
).eval()
batches = [images(8) for _ in range(4)]

prepared = tq.prepare(model)
prepared.qconfig = tq.get_default_qconfig("x86")  # expect: unused-override
for batch in batches:
    prepared(batch)
quantized = tq.convert(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {10 * torch.log10(want.pow(2).sum() / (want - got).pow(2).sum()):.2f} dB")
