import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Head(nn.Module):
    """Pixel coordinates and probabilities leave in one tensor, under one scale."""

    def __init__(self):
        super().__init__()
        self.boxes = nn.Conv2d(8, 4, 1)
        self.scores = nn.Conv2d(8, 6, 1)

    def forward(self, x):
        boxes = torch.relu(self.boxes(x))
        scores = torch.relu(self.scores(x))
        return torch.cat([boxes, scores], dim=1)  # expect: low-sqnr


torch.manual_seed(0)
model = Head().eval()
with torch.no_grad():
    model.boxes.weight *= 150
    model.boxes.bias.fill_(320)
    model.scores.weight *= 0.3
batches = [torch.randn(4, 8, 10, 10) for _ in range(4)]

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer)
for batch in batches:
    prepared(batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
print(
    f"scores that are not zero: {want[:, 4:].count_nonzero()} float, {got[:, 4:].count_nonzero()} quantized"
)
