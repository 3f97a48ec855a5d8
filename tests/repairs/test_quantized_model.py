"""Repairs after `quantize_`, judged by the library's own forward pass on inputs that they never saw."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torchao import quantization as ao

from qdqlint.repairs import correct_bias, float_weights, repair_quantized, round_weights, tune_weight_range

ALL = [tune_weight_range, round_weights, correct_bias]
INT4 = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(8))
CONFIGS = {
    "int4": INT4,
    "asymmetric": ao.IntxWeightOnlyConfig(torch.int3, ao.PerAxis(0), ao.MappingType.ASYMMETRIC),
    "8da4w": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(16)),
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 per tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), version=2),
    "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(*shape):
    mixing = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))
    return torch.randn(*shape, 4) @ mixing + 0.05 * torch.randn(*shape, 32)


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))


def quantized(original, config=INT4, kinds=(nn.Linear, nn.Conv2d, nn.Embedding)):
    model = copy.deepcopy(original)
    floats = float_weights(model)
    ao.quantize_(model, config, lambda module, _: isinstance(module, kinds))
    return model, floats


def error(model, original, x):
    with torch.no_grad():
        return model(x).float().dist(original(x).float())


def part_left(original, batches, fresh, config=INT4):
    model, floats = quantized(original, config)
    before = error(model, original, fresh)
    repair_quantized(model, floats, batches, each_layer=ALL)
    return error(model, original, fresh) / before


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in CONFIGS), ("int4", torch.bfloat16)]
)
def test_a_repaired_model_is_better_and_saves_as_before(name, dtype):
    original, fresh = mlp().to(dtype), correlated(200).to(dtype)
    model, floats = quantized(original, CONFIGS[name])
    plain = copy.deepcopy(model)
    repair_quantized(model, floats, [correlated(2, n).to(dtype) for n in (70, 90)], each_layer=ALL)
    assert error(model, original, fresh) < (0.9 if "dynamic" in name else 0.6) * error(plain, original, fresh)
    assert all(torch.equal(floats[name], each) for name, each in original.named_parameters())

    saved = [io.BytesIO(), io.BytesIO()]
    torch.save(model.state_dict(), saved[0])
    torch.save(plain.state_dict(), saved[1])
    assert saved[0].tell() == pytest.approx(saved[1].tell(), abs=128)
    plain.load_state_dict(torch.load(io.BytesIO(saved[0].getvalue())), assign=True)
    assert torch.equal(plain(fresh), model(fresh))


def test_a_repaired_model_exports():
    (model, floats), x = quantized(mlp()), correlated(100)
    repair_quantized(model, floats, [x], each_layer=ALL)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("options", [{"padding": "same", "dilation": 2}, {"groups": 2, "stride": (2, 1)}])
def test_a_convolution_is_fitted_to_its_own_patches(options):
    original = nn.Sequential(nn.Conv2d(32, 8, (3, 2), bias=False, **options))
    x, fresh = (correlated(8, 9, 9).movedim(-1, 1) for _ in range(2))
    assert part_left(original, [x], fresh) < 0.4


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 32), nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        chosen, out = self.router(x)[:, 0] > 0, x.new_zeros(len(x), 16)
        for expert, rows in zip(self.experts, (chosen, ~chosen), strict=True):
            if rows.any():
                out[rows] = expert(x[rows])
        return out


def test_batches_may_take_different_branches():
    assert part_left(Routed(), [correlated(1), correlated(1), correlated(400)], correlated(400)) < 0.6


def seen_by_repairs(original, batches):
    fits = []
    repair_quantized(*quantized(original), batches, each_layer=[fits.append])
    return [each.moments for each in fits]


def test_a_layer_gets_the_quantized_input_and_the_float_output():
    original, x = mlp(), correlated(50)
    (model, floats), fits = quantized(original), []
    repair_quantized(model, floats, [x], each_layer=[*ALL, fits.append], rows=20)
    moments, got = fits[1].moments, model[:2](x[:20])
    torch.testing.assert_close(moments.yx[0], (original[:3](x[:20]) - original[2].bias).T @ got)


def test_a_layer_that_is_called_twice_is_fitted_to_both_calls():
    layer, x = nn.Linear(32, 32), correlated(10)
    (moments,) = seen_by_repairs(nn.Sequential(layer, layer), [x])
    torch.testing.assert_close(moments.x[0], x.sum(0) + layer(x).sum(0))


class Siblings(nn.ModuleList):
    def forward(self, x):
        y = self[0](x) + self[1](x)
        return y + self[2](x.mul_(2))


def test_siblings_share_their_statistics_until_the_input_is_written():
    x = correlated(10)
    q, k, v = seen_by_repairs(Siblings(nn.Linear(32, 8) for _ in range(3)), [x])
    assert q.xx is k.xx
    torch.testing.assert_close(v.xx[0], 4 * x.T @ x)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.spare = nn.Embedding(16, 32), nn.Linear(32, 16), nn.Linear(32, 8)
        self.head.weight = self.embed.weight
        self.register_buffer("position", torch.zeros(()))

    def forward(self, ids, attention_mask=None):
        self.position += 1 + torch.rand(())
        return self.head(self.embed(ids))


def test_padding_is_left_out_and_other_layers_are_named_in_one_warning():
    ids, mask = torch.randint(16, (2, 5)), torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    with pytest.warns(UserWarning, match=r"not repaired: embed, spare \(no batch calls") as caught:
        (moments,) = seen_by_repairs(Text(), [{"ids": ids, "attention_mask": mask}, (ids, mask)])
    assert (moments.count, len(caught)) == (16, 1)


def test_the_state_of_the_model_and_of_the_process_is_kept():
    (model, floats), ids = quantized(Text()), torch.randint(16, (2, 5))
    model.head.weight = model.embed.weight
    state, threads = torch.get_rng_state(), threading.active_count()
    with pytest.warns(UserWarning, match="embed .another module shares"), torch.inference_mode():
        repair_quantized(model, floats, [ids], each_layer=ALL)
    assert (model.training, model.position, threading.active_count()) == (True, 0, threads)
    assert torch.equal(state, torch.get_rng_state())


def test_a_float8_layer_stays_as_it_is():
    (model, floats), x = quantized(mlp(), ao.Float8WeightOnlyConfig()), correlated(10)
    before = model(x)
    with pytest.warns(UserWarning, match=r"0, 2, 4 \(their format"):
        repair_quantized(model, floats, [x], each_layer=ALL)
    assert torch.equal(model(x), before)


def test_an_error_in_a_pass_reaches_the_caller():
    threads = threading.active_count()
    with pytest.raises(RuntimeError, match=r"shapes|size"):
        repair_quantized(*quantized(mlp()), [correlated(4), torch.ones(4, 5)], each_layer=ALL)
    assert threading.active_count() == threads


def test_float_weights_that_no_longer_fit_the_model_are_refused():
    (model, floats), x = quantized(mlp()), correlated(10)
    repair_quantized(model, floats, [x], each_layer=ALL)
    with pytest.raises(ValueError, match=r"0\.bias has changed"):
        repair_quantized(model, floats, [x], each_layer=ALL)


@pytest.mark.parametrize("name", ["int4", "asymmetric"])
def test_a_pruned_model_keeps_its_zeros_and_still_gains(name):
    original, fresh = mlp(), correlated(200)
    for layer in original[::2]:
        fours = layer.weight.data.view(-1, 4)
        fours.scatter_(1, fours.abs().argsort(1)[:, :2], 0)
    model, floats = quantized(original, CONFIGS[name])
    before = error(model, original, fresh)

    repair_quantized(model, floats, [correlated(2, 90)], each_layer=ALL)

    for layer, pruned in zip(model[::2], original[::2], strict=True):
        assert not layer.weight.dequantize()[pruned.weight == 0].any()
    assert error(model, original, fresh) < 0.8 * before
