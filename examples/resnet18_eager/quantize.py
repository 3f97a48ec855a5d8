"""Quantizes a pretrained ResNet-18 in eager mode, with per-tensor weights, calibrated on real photographs."""

import timm
import torch
from skimage import data
from torch.ao.quantization import convert, default_qconfig, prepare
from torchvision.models.quantization import resnet18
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

# torchvision's edition has the stubs and the FloatFunctionals that eager mode needs.
model = resnet18()
model.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
model.eval().fuse_model()

model.qconfig = default_qconfig
prepared = prepare(model)
with torch.no_grad():
    for batch in batches:
        prepared(batch)
quantized = convert(prepared)

with torch.no_grad():
    want = torch.cat([model(batch) for batch in batches])
    got = torch.cat([quantized(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
