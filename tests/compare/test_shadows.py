import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver

from tests.compare.flow import int8, measure, sqnr_db


def activation(x, observer=MinMaxObserver, qscheme=torch.per_tensor_affine):
    seen = observer(dtype=torch.int8, qscheme=qscheme, quant_min=-128, quant_max=127, eps=2**-12)
    seen(x)
    scale, zero_point = (each.item() for each in seen.calculate_qparams())
    return lambda y: torch.fake_quantize_per_tensor_affine(y, scale, zero_point, -128, 127)


def by_rows(weight, width, low=-127, high=127):
    rows = weight.reshape(-1, width)
    scales = rows.abs().amax(1) / ((high - low) / 2)
    zeros = torch.zeros(len(rows), dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(rows, scales, zeros, 0, low, high).view(weight.shape)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return torch.add(self.linear(x), x, alpha=3)


@torch.no_grad()
def test_each_shadow_is_plain_torch_with_that_qconfig():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(64, 64)
    model.linear.weight[0] *= 5
    layers = measure(model, [x], int8(per_channel=False)).with_candidates()
    weight, hidden, output = model.linear.weight, model.linear(x), model(x)
    per_tensor, per_channel = by_rows(weight, weight.numel()), by_rows(weight, 64)

    def linear(inputs, stored):
        return functional.linear(inputs, stored, model.linear.bias)

    def static(stored, **how):
        return activation(hidden, **how)(linear(activation(x, **how)(x), stored))

    def add(**how):
        total = activation(hidden, **how)(hidden) + 3 * activation(x, **how)(x)
        return activation(output, **how)(total)

    symmetric, histogram = {"qscheme": torch.per_tensor_symmetric}, {"observer": HistogramObserver}
    expected = {
        ("linear", "per-channel"): static(per_channel),
        ("linear", "symmetric"): static(per_tensor, **symmetric),
        ("linear", "histogram"): static(per_tensor, **histogram),
        ("linear", "weight-only"): linear(x, per_channel),
        ("linear", "dynamic"): linear(activation(x)(x), per_channel),
        ("linear", "int4-groups"): linear(activation(x)(x), by_rows(weight, 32, -8, 7)),
        ("add", "symmetric"): add(**symmetric),
        ("add", "histogram"): add(**histogram),
    }
    for (name, key), result in expected.items():
        decibels = sqnr_db(hidden if name == "linear" else output, result)
        assert layers[name].candidate(key).local_sqnr_db == pytest.approx(decibels, abs=0.1), (name, key)
    assert layers["linear"].local_sqnr_db == pytest.approx(sqnr_db(hidden, static(per_tensor)), abs=0.1)
    assert layers["add"].local_sqnr_db == pytest.approx(sqnr_db(output, add()), abs=0.1)


def test_the_users_candidates_and_loss(project):
    project.copy("decoy").write(
        "mine.py",
        """
        from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config

        def candidates():
            return {"mine": get_symmetric_quantization_config(is_per_channel=True)}

        def loss(reference, quantized):
            return (quantized - reference).square().sum() / reference.square().sum()
        """,
    )
    layer = project.run(candidates="mine.py:candidates", loss="mine.py:loss").layers_by_name()["main"]
    mine = layer.candidate("custom:mine")
    assert mine.local_sqnr_db == pytest.approx(layer.candidate("per-channel").local_sqnr_db, abs=0.1)
    assert mine.loss == pytest.approx(10 ** (-mine.local_sqnr_db / 10), rel=0.1)
    assert layer.candidate("float").loss == 0
