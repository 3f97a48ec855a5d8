"""Lazy modules, weights on the meta device, and tensors that `deepcopy` refuses."""

import pytest

from tests.project import report_of

SCRIPT = """\
import torch
from torch import nn
from torch.ao import quantization as tq
from torchao.quantization import Int8WeightOnlyConfig, quantize_

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 8)
        {member}

    def forward(self, x):
        return {output}

torch.manual_seed(0)
model, x = Net().eval(), torch.randn(8, 32)
want = model(x) if {runs_first} else None
{quantize}
got = model(x)
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB" if {runs_first} else "")
"""
DYNAMIC = 'tq.quantize_dynamic(model, {"linear"}, inplace=True)'
TORCHAO = 'quantize_(model, Int8WeightOnlyConfig(), lambda module, name: name == "linear")'
each_library = pytest.mark.parametrize("quantize", [DYNAMIC, TORCHAO], ids=["eager", "torchao"])


def write(project, member, quantize, output="self.linear(x)", runs_first=True):
    script = SCRIPT.format(member=member, output=output, quantize=quantize, runs_first=runs_first)
    project.write("quantize.py", script)


@each_library
def test_a_lazy_module_that_never_runs_is_passed_over(project, quantize):
    write(project, "self.head, self.norm = nn.LazyLinear(4), nn.LazyBatchNorm1d(affine=False)", quantize)

    conversion = project.run()

    assert [layer.fqn for layer in conversion.layers] == ["linear"]
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.01)


def test_a_lazy_module_that_first_runs_after_the_conversion_is_named_as_the_cause(project):
    write(project, "self.head = nn.LazyLinear(4)", TORCHAO, "self.head(self.linear(x))", runs_first=False)

    failure = report_of(project.analyze()).failure

    assert failure.kind != "internal"
    assert "A LazyLinear had no weights yet" in failure.message


def test_a_weight_on_the_meta_device_is_named_as_the_cause(project):
    write(project, 'self.head = nn.Linear(4, 4, device="meta")', TORCHAO)

    failure = report_of(project.analyze()).failure

    assert failure.message.startswith("`head.weight` is on the meta device")
    assert failure.location.line == 18


@pytest.mark.parametrize(
    "member",
    [
        "self.mix = nn.Parameter(torch.rand(8, 8).to_sparse_csr(), requires_grad=False)",
        'self.register_buffer("mix", torch.rand(8, 8).to_sparse_csr())',
    ],
    ids=["parameter", "buffer"],
)
def test_an_eager_model_may_hold_a_sparse_matrix(project, member):
    write(project, member, DYNAMIC, "self.mix @ self.linear(x)")

    assert project.run().output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.01)
