"""Scales move between modules only where the float function is kept."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

from qdqlint.repairs import equalize_modules, float_weights, repair_quantized, smooth_modules

DYNAMIC = ao.Int8DynamicActivationInt8WeightConfig()


class Block(nn.Module):
    """`code` is its forward pass. Its norm and its first layer make one channel an outlier."""

    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.code, self.norm = code, nn.LayerNorm(32)
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        with torch.no_grad():
            self.norm.bias.normal_()
            for writer in (self.norm, self.a):
                writer.weight[0] *= 100
            for reader in (self.b, self.c):
                reader.weight[:, 0] /= 100

    def forward(self, x):
        return self.code(self, x)


def part_left(original, step, config=DYNAMIC, skipped=None):
    """Gives the part of the error that is left."""
    x, fresh = torch.randn(2, 200, 32).to(original.a.weight.dtype)
    model = copy.deepcopy(original)
    floats = float_weights(model)
    ao.quantize_(model, config, lambda module, name: isinstance(module, nn.Linear) and name != skipped)
    with torch.no_grad():
        before = model(fresh).dist(original(fresh))
        repair_quantized(model, floats, [x], first=[step])
        assert all(torch.equal(floats[name], each) for name, each in original.named_parameters())
        return model(fresh).dist(original(fresh)) / before


KEPT = {
    "siblings": lambda m, x: m.a(x) / 100 + m.b(y := m.norm(x)) + m.c(y),
    "a norm by hand": lambda m, x: m.b(m.norm.weight.float() * x) + 0 * (m.c(x) + m.a(x) + m.norm.bias),
    "relu": lambda m, x: m.c(m.b(m.a(x).relu().view(2, -1, 32)).tanh() + 0 * m.norm(x).view(2, -1, 32)),
    "a gate": lambda m, x: m.c(functional.silu(m.b(x)) * m.a(x)) + 0 * m.norm(x),
}
REFUSED = {
    "residual": lambda m, x: m.b(y := m.norm(x)) + y + m.a(x) + m.c(x),
    "one plus weight": lambda m, x: m.b(x * (1 + m.norm.weight)) + m.norm.bias + m.a(x) + m.c(x),
    "gelu": lambda m, x: m.b(functional.gelu(m.a(x))) + m.norm(x) + m.c(x),
    "squared": lambda m, x: m.b((y := m.a(x)) * y) + m.norm(x) + m.c(x),
    "transposed": lambda m, x: m.b(m.a(x[:32]).T) + m.norm(x[0]) + m.c(x[0]),
    "cached": lambda m, x: m.b(vars(m).update(cache=m.norm(x)) or m.cache) + m.a(x) + m.c(x),
    "a reader with two inputs": lambda m, x: m.b(m.norm(x)) + m.b(x) + m.a(x) + m.c(x),
    "a weight that is read again": lambda m, x: m.b(m.norm(x)) + m.norm.weight + m.a(x) + m.c(x),
    "a branch that is not taken": lambda m, x: (m.b if len(x) else m.c)(m.norm(x)) + m.a(x),
}


@pytest.mark.parametrize("name", KEPT)
def test_smoothing_spares_a_quantized_input_its_outlier(name):
    assert part_left(Block(KEPT[name]), smooth_modules) < 0.5


@pytest.mark.parametrize("name", REFUSED)
def test_no_scale_moves_where_it_would_change_the_function(name):
    with pytest.warns(UserWarning, match="No scale can move"):
        assert part_left(Block(REFUSED[name]), smooth_modules) == 1


def test_a_reader_in_float_keeps_the_scale_where_it_is():
    with pytest.warns(UserWarning, match="No scale can move"):
        assert part_left(Block(KEPT["siblings"]), smooth_modules, skipped="c") == 1


def test_a_reader_that_the_trace_cannot_see_is_caught_by_the_output():
    def code(m, x):
        y = m.norm(x)
        with torch._C.DisableTorchFunction():
            hidden = y + 0
        return m.b(y) + hidden + m.a(x) + m.c(x)

    with pytest.warns(UserWarning, match="changed the float model's output"):
        assert part_left(Block(code), smooth_modules) == 1


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
def test_smoothing_gives_large_channels_finer_weights(mapping):
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16), mapping)
    assert part_left(Block(KEPT["siblings"]).bfloat16(), smooth_modules, config) < 0.5


def test_equalization_helps_weights_that_share_one_scale():
    config = ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), version=2)
    assert part_left(Block(KEPT["relu"]), equalize_modules, config) < 0.2
