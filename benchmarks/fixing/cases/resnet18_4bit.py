"""4-bit weights for ResNet-18. With --fresh it is judged on photographs that it otherwise never sees."""

import sys

import timm
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from photos import crops, fresh_photos, usual_photos
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

calibration = crops(usual_photos(), 32, side=128, seed=0).split(8)
if "--fresh" in sys.argv:
    validation = crops(fresh_photos(), 32, side=128, seed=1).split(8)
else:
    validation = crops(usual_photos(), 32, side=128, seed=2).split(8)

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
with torch.no_grad():
    want = torch.cat([model(batch) for batch in validation])

config = get_symmetric_quantization_config(is_per_channel=True, weight_qmin=-8, weight_qmax=7)
quantizer = XNNPACKQuantizer().set_global(config)
prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
with torch.no_grad():
    for batch in calibration:
        prepared(batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    got = torch.cat([quantized(batch) for batch in validation])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
