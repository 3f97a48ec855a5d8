"""`qdqlint.compare`, against plain torch."""

import copy
import json

import pytest
import torch
import torch.ao.quantization as tq
from torch import nn

import qdqlint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(8)  # Ahead of its convolution, so that order cannot pair them.
        self.conv = nn.Conv2d(3, 8, 3)
        self.relu = nn.ReLU(inplace=True)
        self.fc = nn.Linear(32, 32)
        self.head = nn.Linear(32, 8)
        self.bn.running_var.uniform_(0.2, 3)
        self.bn.running_mean.normal_(0, 0.2)

    def stem(self, x):
        return self.relu(self.bn(self.conv(x)))

    def forward(self, x):
        return self.head(self.fc(self.stem(x).flatten(1)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


@pytest.fixture
def x(model):
    return torch.randn(16, 3, 4, 4)


def sqnr(want, got):
    return pytest.approx((20 * torch.log10(want.norm() / (want - got).norm())).item(), abs=0.02)


def rounded(value, bits):
    step = value.abs().max() / (2 ** (bits - 1) - 1)
    return (value / step).round() * step


class Rounding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return rounded(self.inner(x), 4)


def test_weights_rounded_in_place(model, x):
    quantized = copy.deepcopy(model)
    quantized.fc.weight.copy_(rounded(model.fc.weight, 3))
    only_fc = quantized(x)
    quantized.head.weight.copy_(rounded(model.head.weight, 8))
    result, hidden = qdqlint.compare(model, quantized, list(x.split(8))), model.stem(x).flatten(1)

    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert result["fc"].weight_sqnr_db == sqnr(model.fc.weight, quantized.fc.weight)
    assert result["fc"].local_sqnr_db == sqnr(model.fc(hidden), quantized.fc(hidden))
    assert result["fc"].alone_sqnr_db == sqnr(model(x), only_fc)
    assert [result[name].weight_qparams.label for name in ("fc", "head")] == ["int3", "int8"]
    assert not result["conv"].quantized
    assert [finding.layer for finding in result.findings] == ["fc"]


def test_wrapper_modules_and_neither_model_changes(model, x):
    quantized = copy.deepcopy(model)
    quantized.relu, quantized.head = Rounding(quantized.relu), Rounding(quantized.head)
    want, got, state = model(x), quantized(x), copy.deepcopy(model.state_dict())
    seed = torch.get_rng_state()
    result = qdqlint.compare(model.train(), quantized.train(), x)

    assert model.bn.training
    assert torch.equal(seed, torch.get_rng_state())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert result.output_sqnr_db == sqnr(want, got)
    assert result["relu"].local_sqnr_db == sqnr(model.eval().stem(x), rounded(model.stem(x), 4))
    assert result["head"].local_sqnr_db == sqnr(want, rounded(want, 4))
    assert result["head"].weight is None


def test_a_norm_folded_by_hand(model, x):
    quantized = tq.fuse_modules(model, ["conv", "bn"])
    folded = quantized.conv.weight.clone()
    quantized.conv.weight.data = rounded(folded, 6)
    conv = qdqlint.compare(model, quantized, x)["conv"]
    assert conv.weight_sqnr_db == sqnr(folded, quantized.conv.weight)
    assert conv.local_sqnr_db == sqnr(model.bn(model.conv(x)), quantized.conv(x))


def eager(model, x):
    wrapped = tq.QuantWrapper(tq.fuse_modules(model, ["conv", "bn", "relu"]))
    wrapped.qconfig = tq.default_qconfig
    quantized = tq.quantize(wrapped, lambda prepared: prepared(x), ())
    return quantized, quantized.module.conv


def graph_mode(model, x):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    prepared = prepare_fx(copy.deepcopy(model), tq.get_default_qconfig_mapping(), (x,))
    prepared(x)
    quantized = convert_fx(prepared)
    return quantized, quantized.conv


@pytest.mark.parametrize("quantize", [eager, graph_mode])
def test_fused_kernels_have_real_figures(model, x, quantize):
    (quantized, kernel), seen = quantize(model, x), []
    result = qdqlint.compare(model, quantized, x)
    kernel.register_forward_hook(lambda module, args, output: seen.append(output.dequantize()))
    folded = nn.utils.fuse_conv_bn_eval(model.conv, model.bn).weight

    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert result["conv"].fused == ("batch_norm", "relu")
    assert result["conv"].local_sqnr_db == sqnr(model.stem(x), seen[0])
    assert result["conv"].weight_sqnr_db == sqnr(folded, kernel.weight().dequantize())
    assert all(layer.impact > 0 for layer in result.layers)


def test_a_decomposed_reference_model_has_the_weights_of_the_kernels(model, x):
    from torch.ao.quantization.quantize_fx import _convert_to_reference_decomposed_fx, prepare_fx

    prepared = prepare_fx(copy.deepcopy(model), tq.get_default_qconfig_mapping(), (x,))
    prepared(x)
    result = qdqlint.compare(model, _convert_to_reference_decomposed_fx(prepared), x)

    stored = graph_mode(model, x)[0].fc.weight().dequantize()
    assert result["fc"].weight_sqnr_db == sqnr(model.fc.weight, stored)
    assert result["fc"].weight_qparams.label == "int8 per-channel"
    assert "no layer is charged" in repr(result)


def test_torchao_tensor_subclasses(model, x):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantized = copy.deepcopy(model)
    quantize_(quantized, Int8WeightOnlyConfig())
    result, hidden = qdqlint.compare(model, quantized, x), model.stem(x).flatten(1)

    assert result.run.flow == "torchao"
    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert result["fc"].local_sqnr_db == sqnr(model.fc(hidden), quantized.fc(hidden))
    assert result["fc"].weight_sqnr_db == sqnr(model.fc.weight, quantized.fc.weight.dequantize())
    assert result["fc"].weight_qparams.label == "int8 per-channel"


def test_a_converted_pt2e_graph(model, x):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(torch.export.export(copy.deepcopy(model), (x,)).module(), quantizer)
    prepared(x)
    quantized = convert_pt2e(prepared)
    result = qdqlint.compare(model, quantized, x)

    weight = model.fc.weight
    step = weight.abs().amax(1, keepdim=True) / 127.5
    assert result.run.flow == "pt2e"
    assert result.output_sqnr_db == sqnr(model(x), quantized(x))
    assert result["fc"].weight_sqnr_db == sqnr(weight, (weight / step).round().clamp(-128, 127) * step)
    assert result["conv"].weight_sqnr_db > 40


def test_a_layer_name_stays_text_in_the_table_and_in_html(x):
    name = "<img src=x onerror=alert(1)>"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 8))
    quantized = copy.deepcopy(model)
    quantized[0].weight.data = rounded(model[0].weight.data, 2)
    result = qdqlint.compare(model, quantized, x)

    header, row = repr(result).split("\n")[2:4]
    assert row.startswith(name)
    assert row.endswith("100%")
    assert len(row) == len(header)
    assert "<img" not in result._repr_html_()
    assert result._repr_html_().count("&lt;img src=x") == 2  # In its row, and in the warning.


def test_bad_arguments_name_their_cause(model, x):
    with pytest.raises(ValueError, match="same object"):
        qdqlint.compare(model, model, x)
    with pytest.raises(ValueError, match="empty"):
        qdqlint.compare(model, copy.deepcopy(model), [])
    with pytest.raises(ValueError, match="conv is quantized, but gets a float tensor"):
        qdqlint.compare(model, eager(model, x)[0].module, x)


def test_in_a_script_the_comparison_joins_the_report(project):
    project.write(
        "quantize.py",
        """
        import copy, torch, qdqlint
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 8),  # expect: low-sqnr 0
            torch.nn.Linear(8, 8),
        )
        quantized, x = copy.deepcopy(model), torch.randn(16, 8)
        quantized[0].weight.data = (model[0].weight.data * 4).round() / 4
        qdqlint.compare(model, quantized, x)
        print(f"output SQNR {20 * torch.log10(model(x).norm() / (model(x) - quantized(x)).norm()):.2f} dB")
        """,
    )
    session = project.analyze()
    project.check_markers(session)
    assert session.record.report.conversions[0].output.sqnr_db == pytest.approx(
        project.printed_sqnr(), abs=0.01
    )


def test_a_comparison_as_a_dict_is_json_with_the_figures(model, x):
    quantized = copy.deepcopy(model)
    quantized.head.weight.copy_(rounded(model.head.weight, 4))
    data = json.loads(json.dumps(qdqlint.compare(model, quantized, x).to_dict(), allow_nan=False))
    assert data["output"]["sqnr_db"] == sqnr(model(x), quantized(x))
    (head,) = (layer for layer in data["layers"] if layer["fqn"] == "head")
    assert head["weight_sqnr_db"] == sqnr(model.head.weight, quantized.head.weight)
