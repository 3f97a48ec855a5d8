"""A weight that is computed at each call counts as the plain weight that it gives."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import qdqlint

SCRIPT = """\
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.nn.utils import parametrizations, parametrize
from torchao.quantization import Int8WeightOnlyConfig, quantize_

torch.manual_seed(0)
model = nn.Sequential(tq.QuantStub(), nn.Linear(32, 32), nn.Linear(32, 8), tq.DeQuantStub()).eval()
parametrizations.{kind}(model[1]).eval()
if {is_removed}:
    parametrize.remove_parametrizations(model[1], "weight")
batches = torch.randn(2, 8, 32)
{quantize}
for batch in batches:
    model(batch)
"""
STATIC = """\
model.qconfig = tq.default_qconfig
tq.prepare(model, inplace=True)(batches[0])
tq.convert(model, inplace=True)"""
TORCHAO = 'quantize_(model, Int8WeightOnlyConfig(), lambda module, name: name == "2")'


def figures(conversion):
    return [(x.fqn, x.op, x.quantized, x.weight_bytes, x.weight_sqnr_db) for x in conversion.layers]


@pytest.mark.parametrize(
    ("kind", "quantize"), [("weight_norm", STATIC), ("spectral_norm", TORCHAO)], ids=["quantized", "in float"]
)
def test_a_script_gets_the_figures_of_one_that_removes_the_parametrization(project, kind, quantize):
    def measured(is_removed):
        project.write("quantize.py", SCRIPT.format(kind=kind, is_removed=is_removed, quantize=quantize))
        return figures(project.run())

    assert measured(False) == measured(True)


def test_compare_counts_it_and_leaves_both_models_as_they_are():
    torch.manual_seed(0)
    model = nn.Sequential(weight_norm(nn.Linear(32, 32)), nn.Linear(32, 8)).eval()
    rounded, x = copy.deepcopy(model), torch.randn(8, 32)
    rounded[1].weight.data.round_(decimals=2)
    outputs = [model(x), rounded(x)]

    first = qdqlint.compare(model, rounded, [x]).layers[0]

    assert (first.fqn, first.quantized, first.weight_bytes) == ("0", False, 32 * 32 * 4)
    assert all(hasattr(each[0], "parametrizations") for each in (model, rounded))
    torch.testing.assert_close([model(x), rounded(x)], outputs, rtol=0, atol=0)
