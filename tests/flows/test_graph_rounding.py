"""A graph's quantize-dequantize pair, as qdqlint replays it, against torch's reference ops."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import fx

from qdqlint.worker.flows.graphs import rounding

OPS = torch.ops.quantized_decomposed


@pytest.mark.parametrize(
    ("axis", "zero_point", "dtype"), [(0, 0, "float32"), (1, 0, "bfloat16"), (2, 3, "float32")]
)
def test_a_weight_with_a_scale_per_channel_is_rounded_to_the_bit(axis, zero_point, dtype):
    torch.manual_seed(0)
    weight = torch.randn(40, 50, 60).to(getattr(torch, dtype))
    count = weight.shape[axis]
    attributes = {"scales": torch.rand(count) / 30 + 1e-3, "zero_points": torch.full((count,), zero_point)}
    grid, graph = (axis, -127, 127, torch.int8), fx.Graph()
    given = (*map(graph.get_attr, attributes), *grid)
    quantize = graph.call_function(OPS.quantize_per_channel.default, (graph.placeholder("weight"), *given))
    dequantize = graph.call_function(OPS.dequantize_per_channel.default, (quantize, *given))

    integers = OPS.quantize_per_channel(weight, *attributes.values(), *grid)
    expected = OPS.dequantize_per_channel(integers, *attributes.values(), *grid)
    assert rounding.read(quantize, dequantize, attributes.get, None).quantize(weight).equal(expected)
