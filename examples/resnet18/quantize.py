"""Quantizes a pretrained ResNet-18 for XNNPACK, with per-tensor weights, calibrated on real photographs."""

import timm
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from skimage import data
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.transforms import v2

preprocess = v2.Compose(
    [
        v2.ToImage(),
        v2.RGB(),
        v2.Resize(176),
        v2.CenterCrop(160),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
)
photographs = [
    data.astronaut(),
    data.chelsea(),
    data.coffee(),
    data.rocket(),
    data.stereo_motorcycle()[0],
    data.camera(),
    data.coins(),
    data.brick(),
]
batches = torch.stack([preprocess(photograph) for photograph in photographs]).split(2)

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=False))
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer)
with torch.no_grad():
    for batch in batches:
        prepared(batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
