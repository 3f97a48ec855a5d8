"""Quantizes a pretrained ResNet-18 in FX graph mode for QNNPACK, calibrated on real photographs."""

import timm
import torch
from skimage import data
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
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

torch.backends.quantized.engine = "qnnpack"
qconfig_mapping = get_default_qconfig_mapping("qnnpack")
prepared = prepare_fx(model, qconfig_mapping, (batches[0],))
with torch.no_grad():
    for batch in batches:
        prepared(batch)
quantized = convert_fx(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
