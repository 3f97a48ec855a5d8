import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from model import load
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

model = load()
batches = [torch.randn(4, 3, 16, 16) for _ in range(4)]

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer)
for batch in batches:
    prepared(batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
