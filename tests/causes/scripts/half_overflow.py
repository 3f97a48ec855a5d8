"""Int8 weights for a float16 model whose inputs are large."""

import copy

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(64, 64)  # expect: non-finite a
        self.b = nn.Linear(64, 64)
        self.c = nn.Linear(64, 10)

    def forward(self, x):
        return self.c(torch.relu(self.b(torch.relu(self.a(x)))))


torch.manual_seed(0)
base = Net().eval()
with torch.no_grad():
    base.b.weight[:, 3] = 20
    base.a.bias[3] = -1000
batches = [(torch.randn(8, 64) * 300).half() for _ in range(2)]
original = base.half()
model = copy.deepcopy(original)
quantize_(model, Int8WeightOnlyConfig())
with torch.no_grad():
    want, got = (torch.cat([each(batch) for batch in batches]).double() for each in (original, model))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
