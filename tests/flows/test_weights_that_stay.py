"""The packed size of layers that a conversion passes over, and whose weight is no plain tensor."""

import pytest

SCRIPT = """\
import torch
from torch import nn
from torchao.quantization import Int8Tensor, Int8WeightOnlyConfig, PerRow, quantize_

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3))).eval()
for layer in model[:2]:
    diagonal = torch.diag(torch.rand(64) + 1)
    layer.weight = nn.Parameter({weight}, requires_grad=False)
quantize_(model, Int8WeightOnlyConfig(), lambda module, name: name == "2")
with torch.no_grad():
    model(torch.randn(8, 64))
"""
INT8 = "Int8Tensor.from_hp(diagonal, PerRow())"


@pytest.mark.parametrize(
    ("weight", "size"),
    [
        (INT8, 64 * 64 + 64 * 4 + 64),
        ("diagonal.to_sparse_csr()", 65 * 8 + 64 * 8 + 64 * 4),
        ("diagonal.to_sparse_csc()", 65 * 8 + 64 * 8 + 64 * 4),
        ("diagonal.to_sparse()", 2 * 64 * 8 + 64 * 4),
    ],
    ids=["int8 already", "rows", "columns", "coordinates"],
)
def test_each_counts_with_the_bytes_that_it_holds(project, weight, size):
    project.write("quantize.py", SCRIPT.format(weight=weight))

    assert [layer.weight_bytes for layer in project.run().layers[:2]] == [size, size]
