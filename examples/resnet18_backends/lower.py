"""Quantizes a pretrained ResNet-18 for one backend, and lowers it with ExecuTorch."""

import argparse

import timm
import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from skimage import data
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.transforms import v2


def for_tosa():
    spec = TosaCompileSpec("TOSA-1.0+INT")
    quantizer = arm.TOSAQuantizer(spec).set_global(arm.get_symmetric_quantization_config())
    return quantizer, TOSAPartitioner(spec)


def for_ethos_u(accelerator):
    spec = EthosUCompileSpec(accelerator)
    quantizer = arm.EthosUQuantizer(spec).set_global(arm.get_symmetric_quantization_config())
    return quantizer, EthosUPartitioner(spec)


def for_xnnpack():
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    return quantizer, XnnpackPartitioner()


TARGETS = {
    "tosa": for_tosa,
    "ethos-u55": lambda: for_ethos_u("ethos-u55-128"),
    "ethos-u85": lambda: for_ethos_u("ethos-u85-256"),
    "xnnpack": for_xnnpack,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", nargs="?", choices=TARGETS, default="ethos-u55")
quantizer, partitioner = TARGETS[parser.parse_args().target]()

preprocess = v2.Compose(
    [
        v2.ToImage(),
        v2.Resize(72),
        v2.CenterCrop(64),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
)
images = [preprocess(photograph)[None] for photograph in (data.astronaut(), data.chelsea(), data.coffee())]

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

prepared = prepare_pt2e(torch.export.export(model, (images[0],)).module(check_guards=False), quantizer)
with torch.no_grad():
    for image in images:
        prepared(image)
quantized = convert_pt2e(prepared)

edge = to_edge_transform_and_lower(
    torch.export.export(quantized, (images[0],)),
    partitioner=[partitioner],
    compile_config=EdgeCompileConfig(_check_ir_validity=False),
)
print(get_delegation_info(edge.exported_program().graph_module).get_summary())
program = edge.to_executorch()
print(f"The program has {len(program.buffer):,} bytes.")
