"""A weight that is computed at each call, a buffer or an attribute counts like a plain parameter."""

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
{change}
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
REMOVAL = '\nparametrize.remove_parametrizations(model[1], "weight")'
TAKEN = "weight = model[1].weight.detach()\ndel model[1].weight\n"
BUFFER, ATTRIBUTE = TAKEN + 'model[1].register_buffer("weight", weight)', TAKEN + "model[1].weight = weight"


def figures(project, change, quantize):
    project.write("quantize.py", SCRIPT.format(change=change, quantize=quantize))
    return [(x.fqn, x.op, x.quantized, x.weight_bytes, x.weight_sqnr_db) for x in project.run().layers]


@pytest.mark.parametrize(
    ("kind", "quantize"), [("weight_norm", STATIC), ("spectral_norm", TORCHAO)], ids=["quantized", "in float"]
)
def test_a_script_gets_the_figures_of_one_that_removes_the_parametrization(project, kind, quantize):
    change = f"parametrizations.{kind}(model[1]).eval()"

    assert figures(project, change, quantize) == figures(project, change + REMOVAL, quantize)


@pytest.mark.parametrize(
    ("change", "quantize"),
    [(BUFFER, STATIC), (BUFFER, TORCHAO), (ATTRIBUTE, "quantize_(model, Int8WeightOnlyConfig())")],
    ids=["eager", "in float", "torchao"],
)
def test_a_buffer_or_an_attribute_gets_the_figures_of_a_parameter(project, change, quantize):
    assert figures(project, change, quantize) == figures(project, "", quantize)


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
