"""Static int8 for DINOv2-small. With --fresh it is judged on photographs that it otherwise never sees."""

import sys

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from photos import crops, fresh_photos, usual_photos
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from transformers import AutoModel


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, images):
        return self.backbone(images).pooler_output


calibration = crops(usual_photos(), 16, side=112, seed=0).split(4)
if "--fresh" in sys.argv:
    validation = crops(fresh_photos(), 32, side=112, seed=1).split(4)
else:
    validation = crops(usual_photos(), 16, side=112, seed=2).split(4)

model = Embedder().eval()
with torch.no_grad():
    want = torch.cat([model(batch) for batch in validation])

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
with torch.no_grad():
    for batch in calibration:
        prepared(batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    got = torch.cat([quantized(batch) for batch in validation])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
