"""4-bit weights for six linear layers that read digits. With --fresh it is judged on other digits."""

import copy
import sys
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
training, usual, fresh = torch.randperm(len(images)).split([640, 512, 645])

layers = [nn.Linear(*widths) for widths in pairwise((64, 128, 192, 96, 128, 64, 10))]
original = nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))[:-1]
optimizer = torch.optim.Adam(original.parameters(), lr=3e-3)
for rows in training.split(64) * 20:
    optimizer.zero_grad()
    nn.functional.cross_entropy(original(images[rows]), labels[rows]).backward()
    optimizer.step()

quantized = copy.deepcopy(original.eval())
quantize_(quantized, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))

validation = images[fresh if "--fresh" in sys.argv else usual].split(64)
with torch.no_grad():
    want = torch.cat([original(batch) for batch in validation])
    got = torch.cat([quantized(batch) for batch in validation])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
