"""Lowers a small image filter to TOSA in float, or quantizes it and lowers it to VGF."""

import argparse

import torch
from executorch.backends.arm.quantizer import VgfQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from skimage import data
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Sharpen(nn.Module):
    """An unsharp mask: adds the difference between an image and its blur."""

    def __init__(self):
        super().__init__()
        self.detail = nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False)
        binomial = torch.tensor([0.25, 0.5, 0.25])
        kernel = -torch.outer(binomial, binomial)
        kernel[1, 1] += 1
        self.detail.weight = nn.Parameter(kernel.repeat(3, 1, 1, 1))

    def forward(self, image):
        return (image + self.detail(image)).clamp(0, 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", nargs="?", choices=("tosa-fp", "vgf"), default="tosa-fp")
target = parser.parse_args().target

photographs = (data.astronaut(), data.chelsea(), data.coffee())
images = [
    torch.tensor(each[:256:4, :256:4]).permute(2, 0, 1)[None].contiguous() / 255 for each in photographs
]
program = torch.export.export(Sharpen().eval(), (images[0],))

if target == "vgf":
    spec = VgfCompileSpec("TOSA-1.0+INT")
    quantizer = VgfQuantizer(spec).set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    for image in images:
        prepared(image)
    program = torch.export.export(convert_pt2e(prepared), (images[0],))
    partitioner = VgfPartitioner(spec)
else:
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))

config = EdgeCompileConfig(_check_ir_validity=False)
edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
print(get_delegation_info(edge.exported_program().graph_module).get_summary())
print(f"The program has {len(edge.to_executorch().buffer):,} bytes.")
