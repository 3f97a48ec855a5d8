"""One script for each flow, on torch and torchao alone. Each prints its own output SQNR."""

MODEL = """
import torch
from torch import nn
from torch.ao import quantization


class Net(nn.Module):
    def __init__(self, stubs):
        super().__init__()
        self.enter = quantization.QuantStub() if stubs else nn.Identity()
        self.first = nn.Linear(32, 64)
        self.relu = nn.ReLU()
        self.middle = nn.Linear(64, 64)
        self.second_relu = nn.ReLU()
        self.last = nn.Linear(64, 8)
        self.leave = quantization.DeQuantStub() if stubs else nn.Identity()

    def forward(self, x):
        x = self.relu(self.first(self.enter(x)))
        return self.leave(self.last(self.second_relu(self.middle(x))))


def load(stubs=False):
    "One row of the middle layer is huge and dead, which ruins a scale that all rows share."
    torch.manual_seed(0)
    net = Net(stubs).eval()
    with torch.no_grad():
        for layer in (net.first, net.middle, net.last):
            nn.init.kaiming_normal_(layer.weight)
        net.middle.weight[5] = -200 * net.middle.weight[5].abs()
    return net, [torch.randn(16, 32) for _ in range(3)]


def evaluate(quantized, batches):
    reference, _ = load()
    with torch.no_grad():
        want = torch.cat([reference(batch) for batch in batches])
        got = torch.cat([quantized(batch) for batch in batches])
    print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""

PT2E = """
import torch
import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer as xiq
from model import evaluate, load
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

model, batches = load()
quantizer = xiq.X86InductorQuantizer().set_global(xiq.get_default_x86_inductor_quantization_config())
# On torch 2.11, this quantizer finds no layer in a graph from the default export.
exported = torch.export.export(model, (batches[0],), strict=True)
prepared = prepare_pt2e(exported.module(), quantizer)
for batch in batches:
    prepared(batch)
evaluate(convert_pt2e(prepared), batches)
"""

TORCHAO = """
from model import evaluate, load
from torchao.quantization import Int8WeightOnlyConfig, PerTensor, quantize_

model, batches = load()
quantize_(model, Int8WeightOnlyConfig(granularity=PerTensor(), version=2))
evaluate(model, batches)
"""

FX = """
from model import evaluate, load
from torch.ao.quantization import QConfigMapping, default_qconfig
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

model, batches = load()
mapping = QConfigMapping().set_global(default_qconfig)
prepared = prepare_fx(model, mapping, (batches[0],))
for batch in batches:
    prepared(batch)
evaluate(convert_fx(prepared), batches)
"""

EAGER = """
from model import evaluate, load
from torch.ao.quantization import convert, default_qconfig, fuse_modules, prepare

model, batches = load(stubs=True)
model = fuse_modules(model, [["first", "relu"], ["middle", "second_relu"]])
model.qconfig = default_qconfig
prepared = prepare(model)
for batch in batches:
    prepared(batch)
evaluate(convert(prepared), batches)
"""

SCRIPTS = {"pt2e": PT2E, "torchao": TORCHAO, "fx": FX, "eager": EAGER}
