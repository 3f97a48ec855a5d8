"""`smooth` and `tune_activation_ranges`, judged by plain torch and by what `convert` makes of the model."""

import copy

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qdqlint.repairs import smooth, tune_activation_ranges
from qdqlint.repairs.channel_paths import channel_paths
from qdqlint.repairs.observers import observers_replaced, rounders_of


class Net(nn.Module):
    """Channel 3 of `norm`, `first` and `scale` is large, and `last` has small weights for it."""

    def __init__(self, function, first_rows=8, outlier=100):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.norm, self.rms = function, nn.LayerNorm(8), nn.RMSNorm(8)
        self.first, self.other, self.last = nn.Linear(8, first_rows), nn.Linear(8, 8), nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.randn(8))
        with torch.no_grad():
            self.norm.bias.normal_(std=0.3)
            for each in (self.norm.weight, self.rms.weight, self.scale):
                each[3] *= outlier
            self.first.weight[-5] *= outlier
            self.last.weight[:, 3] /= outlier

    def forward(self, x):
        return self.function(self, x)


def tokens(seed, count=2):
    return torch.randn(count, 16, 8, 8, generator=torch.Generator().manual_seed(seed)).unbind()


def prepare(model, batches=None, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(True, **config))
    exported = torch.export.export(model.eval(), tokens(0)[:1]).module()
    return calibrated(prepare_pt2e(exported, quantizer), batches)


def calibrated(prepared, batches=None):
    for batch in batches or tokens(0):
        prepared(batch)
    return prepared


def fresh_sqnr_db(model, quantized):
    (batch,) = tokens(1, count=1)
    with torch.no_grad():
        return float(20 * torch.log10(model(batch).norm() / (model(batch) - quantized(batch)).norm()))


def gain_db(model, prepared, repair, convert=convert_pt2e):
    state = copy.deepcopy(model.state_dict())
    before = fresh_sqnr_db(model, convert(copy.deepcopy(prepared)))
    random_state = torch.get_rng_state()
    repair(prepared, tokens(0))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with observers_replaced(prepared, {}):
        assert fresh_sqnr_db(model, prepared) > 90
    with observers_replaced(prepared, rounders_of(prepared)):
        simulated = fresh_sqnr_db(model, prepared)
    after = fresh_sqnr_db(model, convert(prepared))
    if convert is convert_pt2e:  # Under FX, no observer in the graph rounds the weights.
        assert after == pytest.approx(simulated, abs=0.5)
    return after - before


def fused_attention(net, x):
    query, key, value = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in net.first(x).chunk(3, -1))
    return net.last(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def norm_to_linear(net, x):
    return net.last(net.norm(x))


@pytest.mark.system
@pytest.mark.parametrize(
    "function",
    [
        norm_to_linear,
        lambda net, x: net.last(net.rms(x)[:, 0]),
        lambda net, x: net.last(net.scale * x),
        lambda net, x: net.last(net.first(x) * nn.functional.silu(net.other(x))),
        lambda net, x: net.last(net.other(x).softmax(-1) @ net.first(x).relu()),
    ],
    ids=["layer norm", "rms norm", "constant factor", "gate", "matmul"],
)
def test_smoothing_removes_an_outlier_and_keeps_the_float_function(function):
    model = Net(function)
    assert gain_db(model, prepare(model), smooth) > 10


def test_smoothing_moves_only_the_values_of_a_fused_attention():
    model = Net(fused_attention, first_rows=24)
    prepared = prepare(model)
    (path,) = channel_paths(prepared, (tokens(0)[:1], {}))
    assert path.is_movable.tolist() == [False] * 16 + [True] * 8
    assert gain_db(model, prepared, smooth) > 10


@pytest.mark.system
def test_smoothing_folds_a_layer_scale_into_the_layer_before_it():
    model = Net(lambda net, x: net.first(x) * net.scale)
    model.scale.data[3] = 0.01
    assert gain_db(model, prepare(model), smooth) > 10


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.last(y := net.norm(x)) + y,
        lambda net, x: (net.last(y := net.norm(x)), y),
        lambda net, x: net.last(nn.functional.gelu(net.first(x))),
        lambda net, x: net.last(net.norm(x).transpose(1, 2)),
        lambda net, x: net.last((y := net.norm(x)) * y),
        lambda net, x: net.last(net.norm(x) @ x),
        lambda net, x: net.last(net.norm(x)) + net.last(x),
        lambda net, x: net.last(net.norm(x)) + net.norm.weight,
        lambda net, x: net.last((y := x.exp()).mul_(net.norm(x))) + y,
    ],
    ids=["residual", "output", "gelu", "axis", "square", "sum", "shared reader", "shared norm", "in place"],
)
def test_no_channel_is_moved_where_the_float_function_would_change(function):
    traced = torch.export.export(Net(function), tokens(0)[:1]).module()
    assert not channel_paths(traced, (tokens(0)[:1], {}))


def saturated(net, x):
    """The large channel does not matter."""
    return net.other(net.first(x).tanh())


def masked(net, x):
    mask = torch.full((8, 8), -1e9).triu(1)
    return (net.other(x) + mask).softmax(-1) @ x


@pytest.mark.parametrize("function", [saturated, pytest.param(masked, marks=pytest.mark.system)])
def test_tuning_clips_what_does_not_matter(function):
    model = Net(function, outlier=30)
    assert gain_db(model, prepare(model), tune_activation_ranges) > 10


def test_no_tuned_range_is_wider_than_its_values():
    """A third of the inputs lie at ±1, so the least clipping sends the descent far back."""
    model, batches = Net(saturated, outlier=30), [each.clamp(-1, 1) for each in tokens(0)]
    prepared = prepare(model, batches)

    tune_activation_ranges(prepared, batches)

    scale, _ = prepared.activation_post_process_0.calculate_qparams()
    assert float(scale) == pytest.approx(2 / 255, rel=0.01)


def test_tuning_keeps_an_outlier_that_matters():
    model = Net(lambda net, x: net.other(net.first(x)))
    assert gain_db(model, prepare(model), tune_activation_ranges) > -1


@pytest.mark.system
def test_dynamic_ranges_are_left_alone():
    model = Net(saturated)
    plain, tuned = prepare(model, is_dynamic=True), prepare(model, is_dynamic=True)
    tune_activation_ranges(tuned, tokens(0))
    assert fresh_sqnr_db(model, convert_pt2e(tuned)) == fresh_sqnr_db(model, convert_pt2e(plain))


@pytest.mark.system
@pytest.mark.parametrize("repair", [smooth, tune_activation_ranges])
def test_a_change_that_the_output_does_not_gain_from_is_dropped(repair):
    model = Net(lambda net, x: net.last(net.norm(x)).exp().clamp(max=0))
    prepared = prepare(model)
    before = convert_pt2e(copy.deepcopy(prepared))
    repair(prepared, tokens(0))
    after = convert_pt2e(prepared)
    assert after.code == before.code
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "repair"), [(norm_to_linear, smooth), (saturated, tune_activation_ranges)]
)
def test_the_fx_flow_is_served_even_in_inference_mode(function, repair):
    model = Net(function, outlier=30).eval()
    mapping = ao.get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = calibrated(
        quantize_fx.prepare_fx(model, mapping.set_object_type(nn.LayerNorm, None), tokens(0)[:1])
    )
    convert = quantize_fx.convert_to_reference_fx
    assert gain_db(model, prepared, torch.inference_mode()(repair), convert) > 6


def test_smoothing_leaves_room_for_a_channel_that_calibration_never_made_active():
    def gated(net, x):
        return net.last(net.first(x).relu())

    model, calibration = Net(gated, outlier=50), [each * (torch.arange(8) > 0) for each in tokens(0)]
    with torch.no_grad():
        model.first.weight[:, 0] = 0
        model.first.weight[0] = 15 * (torch.arange(8) == 0)
        model.first.bias[0] = -1
        model.last.weight[1:, 0], model.last.bias[0] = 0, -2  # The output's range has room for it.
        model.last.weight[0] = 0.05 * (torch.arange(8) == 0)
    prepared = prepare(model, calibration)
    before_db = fresh_sqnr_db(model, convert_pt2e(copy.deepcopy(prepared)))
    smooth(prepared, calibration)

    assert before_db > 25
    assert fresh_sqnr_db(model, convert_pt2e(prepared)) > before_db - 1
