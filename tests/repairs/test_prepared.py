"""`repair_prepared` and `equalize`, judged by plain torch and by what `convert` makes of the model."""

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

from qdqlint.repairs import (
    correct_bias,
    equalize,
    record_inputs,
    repair_prepared,
    round_weights,
    tune_weight_range,
)
from qdqlint.repairs.graph_moments import input_windows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

EACH_LAYER = [tune_weight_range, round_weights, correct_bias]
INT4 = {"is_per_channel": True, "weight_qmin": -8, "weight_qmax": 7}


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.activation = nn.Conv2d(3, 8, 3, stride=2, padding=1), activation()
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.grouped = nn.Conv2d(8, 8, 1, groups=2, bias=False)
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 6)
        self.add = torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x):
        x = self.activation(self.stem(x))
        x = self.add.add(x, self.grouped(self.activation(self.depthwise(x))))
        return self.head(self.pool(x).flatten(1))


def images(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(16, 3, 1, 1, generator=generator) + torch.rand(16, 3, 8, 8, generator=generator)]


def sqnr_db(model, quantized, batch):
    with torch.no_grad():
        return float(20 * torch.log10(model(batch).norm() / (model(batch) - quantized(batch)).norm()))


def calibrated(prepared, batches):
    inputs = record_inputs(prepared)
    for batch in batches:
        prepared(batch)
    return prepared, inputs


def pt2e(model, batches, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    return calibrated(prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer), batches)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 17)),
        (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), (2, 4, 7, 9)),
        (nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect"), (4, 5, 5)),
        (nn.Conv3d(2, 3, 2, stride=2), (2, 2, 4, 5, 6)),
    ],
)
def test_windows_times_the_weight_are_the_convolution(layer, shape):
    x = torch.randn(shape)
    windows = input_windows(x, layer.kernel_size, vars(layer))
    patches = windows.reshape(-1, layer.groups, layer.weight[0].numel()).transpose(0, 1)
    got = (patches @ layer.weight.view(layer.groups, -1, patches.shape[2]).mT).transpose(0, 1).flatten(1)
    want = layer(x).movedim(-len(layer.kernel_size) - 1, -1).flatten(0, -2)
    torch.testing.assert_close(got + layer.bias, want)


def test_convert_gives_the_chosen_integers_even_after_more_calibration():
    model, batches, fits = Net().eval(), images(0) + images(1), []
    state = copy.deepcopy(model.state_dict())
    prepared, inputs = pt2e(model, batches, **INT4)
    plain = convert_pt2e(pt2e(model, batches, **INT4)[0])
    random_state = torch.get_rng_state()
    repair_prepared(prepared, inputs, each_layer=[*EACH_LAYER, fits.append])
    assert torch.equal(random_state, torch.get_rng_state())
    prepared(batches[0])
    quantized = convert_pt2e(prepared)

    weights = [each for each in quantized.graph.nodes if "dequantize_per_channel" in str(each.target)]
    assert len(weights) == 4
    for node, fit in zip(weights, fits, strict=True):
        integers, scale = (getattr(quantized, each.target) for each in node.args[:2])
        assert torch.equal(integers.flatten(1).float(), fit.grid.integers(fit.weight))
        assert torch.equal(scale, fit.grid.scale[:, 0])
    assert len(inputs) == 2
    assert quantized.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert sqnr_db(model, quantized, *images(2)) > sqnr_db(model, plain, *images(2)) + 6


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_layer_is_fitted_to_what_the_converted_model_feeds_it(is_dynamic):
    torch.manual_seed(0)
    model, fits = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), []
    batch = torch.randn(32, 8)
    prepared, inputs = pt2e(model, [batch], is_dynamic=is_dynamic, **INT4)
    repair_prepared(prepared, inputs, each_layer=[round_weights, fits.append])
    quantized = convert_pt2e(prepared)
    interpreter = torch.fx.Interpreter(quantized, garbage_collect_values=False)
    interpreter.run(batch)
    last = quantized.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[-1]
    x, y = interpreter.env[last.args[0]], model(batch) - model[2].bias
    torch.testing.assert_close(fits[-1].moments.yx[0], y.T @ x)


def test_rows_that_are_held_back_are_not_seen():
    model, batch, fits = nn.Sequential(nn.Linear(4, 4)), torch.randn(8, 4), []
    prepared, _ = pt2e(model, [batch])
    batch[4:] = torch.nan
    repair_prepared(prepared, [batch], each_layer=[fits.append], rows=4)
    assert fits[0].moments.yx.isfinite().all()


def test_a_layer_that_is_called_twice_is_left_alone():
    twice, batch, fits = nn.Linear(4, 4), torch.randn(8, 4), []
    model = nn.Sequential(twice, nn.ReLU(), twice, nn.ReLU(), nn.Linear(4, 3))
    prepared, inputs = pt2e(model, [batch])
    repair_prepared(prepared, inputs, first=[equalize], each_layer=[fits.append])
    assert [fit.weight.tolist() for fit in fits] == [model[4].weight.tolist()]


def uneven(activation):
    model = Net(activation).eval()
    with torch.no_grad():
        model.depthwise.weight[0] *= 50
        model.grouped.weight[:4, 0] /= 50
    return model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.GELU])
def test_equalization_keeps_the_float_function(activation):
    model, batches = uneven(activation), images(0)
    prepared, inputs = pt2e(model, batches)
    repair_prepared(prepared, inputs, first=[equalize])
    torch.testing.assert_close(prepared(10 * batches[0]), model(10 * batches[0]), rtol=1e-4, atol=1e-4)
    assert torch.equal(prepared.stem.weight, model.stem.weight) == (activation is not nn.ReLU)


def eager(model, qconfig):
    wrapped = ao.QuantWrapper(copy.deepcopy(model)).eval()
    wrapped.qconfig = qconfig
    return ao.prepare(wrapped), ao.convert


def fx(model, qconfig):
    mapping = ao.QConfigMapping().set_global(qconfig)
    return quantize_fx.prepare_fx(model, mapping, tuple(images(0))), quantize_fx.convert_fx


@pytest.mark.parametrize("flow", [eager, fx])
@pytest.mark.parametrize(
    "repairs", [{"first": [equalize]}, {"each_layer": EACH_LAYER}], ids=["first", "each"]
)
def test_the_older_flows_gain_too(flow, repairs):
    model, results = uneven(nn.ReLU), []
    state = copy.deepcopy(model.state_dict())
    weight = ao.MinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, quant_min=-16, quant_max=15
    )
    for chosen in ({}, repairs):
        prepared, convert = flow(model, ao.QConfig(ao.MinMaxObserver, weight))
        repair_prepared(*calibrated(prepared, images(0) + images(1)), **chosen)
        results.append(sqnr_db(model, convert(prepared), *images(2)))
    assert results[1] > results[0] + 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_qat_is_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    model.qconfig = ao.default_qat_qconfig
    with pytest.raises(ValueError, match="QAT"):
        repair_prepared(ao.prepare_qat(model), [torch.ones(1, 2)])
