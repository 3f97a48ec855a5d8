"""XNNPACKQuantizer gives each input of an add its own scale; the script prints them."""

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Net(nn.Module):
    def forward(self, big, small):
        return torch.tanh((big + small)[:, 1:] * 1.0)


torch.manual_seed(0)
gain = torch.ones(1, 16, 1)
gain[0, 0] = 60


def smooth():
    return torch.randn(4, 16, 32).cumsum(2) / 4


data = [(smooth() * gain, smooth()) for _ in range(3)]
quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(Net().eval(), data[0]).module(), quantizer)
for batch in data:
    prepared(*batch)
quantized = convert_pt2e(prepared)
add = next(n for n in quantized.graph.nodes if n.name == "add")
print("input scales of the add:", [a.args[1] for a in add.args])
