"""`qdqlint.compare` on models that were rescaled, keep state, or leave torch inside `forward`."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import qdqlint
from tests.test_api import rounded, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(64, 600), nn.Linear(64, 600), nn.Linear(600, 64)
        self.norm = nn.LayerNorm(64)
        self.norm.bias.data.normal_()

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.up(x) * self.gate(x).sigmoid())


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Block().eval().requires_grad_(False)


@pytest.fixture
def x(model):
    return torch.randn(16, 64)


def smoothed(model, readers=("up", "gate")):
    model, first, second = copy.deepcopy(model), torch.rand(64) * 3 + 0.3, torch.rand(600) * 3 + 0.3
    for each in model.norm.parameters():
        each /= first
    for name in readers:
        model.get_submodule(name).weight *= first
    model.up.weight /= second[:, None]
    model.up.bias /= second
    model.down.weight *= second
    return model


def by_hand(model):
    for layer in (model.up, model.down):
        layer.weight.copy_(rounded(layer.weight, 8))
    return model


def dynamic(model):
    return torch.ao.quantization.quantize_dynamic(model, {"up", "down"})


@pytest.mark.parametrize("quantize", [by_hand, dynamic])
def test_rescaling_is_no_error(model, x, quantize):
    smooth = smoothed(model)
    quantized = quantize(copy.deepcopy(smooth))
    result, normed = qdqlint.compare(model, quantized, x), smooth.norm(x)

    assert [layer.fqn for layer in result.layers if layer.quantized] == ["up", "down"]
    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert result["up"].local_sqnr_db == pytest.approx(
        sqnr(smooth.up(normed), quantized.up(normed)).expected, abs=0.3
    )
    assert result.findings == ()


def test_rescaling_that_a_reader_does_not_undo_is_blamed(model, x):
    quantized = by_hand(smoothed(model, readers=["up"]))
    result = qdqlint.compare(model, quantized, x)
    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert "norm" in [finding.layer for finding in result.findings]


def test_a_layer_that_rescales_its_own_input(model, x):
    quantized, factors = copy.deepcopy(model), torch.rand(64) * 3 + 0.3
    quantized.up.weight.copy_(rounded(model.up.weight * factors, 8))
    quantized.up.register_forward_pre_hook(lambda _, args: args[0] / factors)
    quantized.down.register_forward_hook(lambda *_: None)
    result = qdqlint.compare(model, quantized, x)

    assert result["up"].weight_sqnr_db == sqnr(model.up.weight, quantized.up.weight / factors)
    assert not result["down"].quantized


class Stream(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.seen, self.calls = block, [], 0
        self.cache = SimpleNamespace(total=torch.zeros(16, 64))
        self.register_buffer("average", torch.zeros(16, 64))

    def forward(self, x):
        y = self.block(x)
        self.calls += 1
        self.seen.append(y)
        self.cache.total += y
        self.average.mul_(0.9).add_(y)
        return self.average + self.cache.total + sum(self.seen) * self.calls


class Outside(nn.Module):
    def __init__(self, block, after):
        super().__init__()
        self.block, self.after = block, after

    def forward(self, x):
        return self.after(self.block, x)


def through_numpy(block, x):
    return torch.from_numpy(np.tanh(np.asarray(block(x))))


def into_a_buffer(block, x):
    return torch.mul(block(x), 2, out=torch.empty(16, 64))


def resized(block, x):
    return block(x).resize_(8, 64)


@torch.no_grad()
def without_gradients(block, x):
    return block(x)


@pytest.mark.parametrize("after", [None, through_numpy, into_a_buffer, resized, without_gradients])
def test_state_and_code_without_gradients_leave_the_blame_where_it_belongs(model, x, after):
    quantized = copy.deepcopy(model)
    quantized.gate.weight.copy_(rounded(model.gate.weight, 2))
    only_gate = copy.deepcopy(quantized)
    by_hand(quantized)
    models = [Outside(each, after) if after else Stream(each) for each in (model, quantized, only_gate)]
    result = qdqlint.compare(*models[:2], x)

    want, got, alone = (each(x) for each in models)
    assert result.output_sqnr_db == sqnr(want, got)
    assert result["block.gate"].alone_sqnr_db == sqnr(want, alone)
    assert result["block.gate"].impact > 0.95
    assert after or (models[0].calls, len(models[0].seen)) == (1, 1)
