"""Models with unusual inputs, outputs and parts, against the figure that the script itself prints."""

import pytest

from tests.project import diagnostics_of, report_of

SCRIPT = """\
import collections, copy, types
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
shared_array = np.zeros((16, 32), "float32")


class Graph:
    def __init__(self, x):
        self.store = types.SimpleNamespace(x=x, edges=torch.arange(len(x)).flip(0), parent=self)


class Slots:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def adjacency(size):
    places = torch.stack([torch.arange(size), torch.randperm(size)])
    return torch.sparse_coo_tensor(places, torch.rand(size), (size, size), check_invariants=True)


def refilled(x):
    shared_array[:] = x
    return shared_array


def inputs():
    x = torch.randn({rows}, 32)
    return ({given},)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 8)
        self.a.weight.data[0] *= 40
        self.b.weight.data[:, 0] /= 40
        self.register_buffer("letters", torch.randn(128, 32))
        self.register_buffer("links", adjacency(16))
        self.part = {part}

    def forward(self, x, other=None):
        {forward}


model = Net().eval()
{quantize}
signal = noise = 0
with torch.no_grad():
    for _ in range(4):
        given = inputs()
        want, got = ({compared} for y in (model(*given), quantized(*given)))
        signal, noise = signal + want.abs().square().sum(), noise + (want - got).abs().square().sum()
print(f"output SQNR {{10 * torch.log10(signal / noise):.3f}} dB")
"""
DYNAMIC = "quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})"
FX = """\
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping("qnnpack"), inputs())
for _ in range(4):
    prepared(*inputs())
quantized = quantize_fx.convert_fx(prepared)"""
TORCHAO = """\
from torchao.quantization import Int8WeightOnlyConfig, PerTensor, quantize_
quantized = copy.deepcopy(model)
quantize_(quantized, Int8WeightOnlyConfig(granularity=PerTensor()))"""
PT2E = """\
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, inputs()).module(), quantizer)
for _ in range(4):
    prepared(*inputs())
quantized = convert_pt2e(prepared)"""

BOTH = "self.b(self.a(x).relu())"
SPARSE = {"given": "x, adjacency(len(x))", "forward": "return self.b(torch.sparse.mm(other, self.a(x)))"}
SCRIPTED = {
    "part": "torch.jit.script(nn.Sequential(nn.Linear(32, 32), nn.Tanh()))",
    "forward": "return self.b(self.a(self.part(x)).relu())",
}
OVERRIDDEN = {
    "forward": f"return {BOTH}\n\n    def __call__(self, x):\n        return super().__call__(x.abs() ** 3)"
}
KINDS = {
    "a sparse input too large to be dense": SPARSE | {"rows": 100_000},
    "a sparse input under FX": SPARSE | {"quantize": FX},
    "a sparse input and buffer under PT2E": SPARSE
    | {"quantize": PT2E, "forward": "return self.b(torch.sparse.mm(other, self.links @ self.a(x)))"},
    "compressed rows": SPARSE | {"given": "x, adjacency(16).to_sparse_csr()"},
    "jagged tensors": {
        "given": "torch.nested.nested_tensor([x[:5], x[5:]], layout=torch.jagged)",
        "forward": "return torch.nested.nested_tensor_from_jagged(self.b(self.a(x.values())), x.offsets())",
        "compared": "y.values()",
    },
    "a sparse output": {"forward": f"return {BOTH}.relu().to_sparse()", "compared": "y.to_dense()"},
    "a complex output": {"forward": f"return torch.view_as_complex({BOTH}.view(16, 4, 2))"},
    "an object that refers to itself": {
        "given": "Graph(x)",
        "forward": "return self.b(self.a(x.store.x)[x.store.parent.store.edges])",
    },
    "slots, under FX": {"given": "Slots(x)", "forward": "return self.b(self.a(x.x))", "quantize": FX},
    "an array that the script refills": {
        "given": "refilled(x)",
        "forward": "return self.b(self.a(torch.from_numpy(x))).numpy()",
        "compared": "torch.tensor(y)",
    },
    "strings": {
        "given": "[f'{each:.3f}' for each in x[:, 0].tolist()]",
        "forward": "return self.b(self.a(torch.stack([self.letters[list(w.encode())].sum(0) for w in x])))",
    },
    "a deque": {
        "given": "collections.deque(x.split(4))",
        "forward": "return self.b(self.a(torch.cat([*x])))",
    },
    "a distribution with a constant scale": {
        "forward": f"return torch.distributions.Normal({BOTH}, 10.0)",
        "compared": "y.mean",
    },
    "an input that is passed on": {"forward": f"return {BOTH}, 100 * x", "compared": "y[0]"},
    "an empty batch": {
        "given": "x[: 16 * next(SIZES)]",
        "quantize": f"SIZES = iter([0, 1, 1, 1])\n{DYNAMIC}",
    },
    "a scripted part": SCRIPTED,
    "a scripted part under FX": SCRIPTED | {"quantize": FX},
    "a scripted part under torchao": SCRIPTED | {"quantize": TORCHAO},
    "a call of the scripted model": {
        "quantize": f"{DYNAMIC}\ntorch.jit.script(quantized.a)(torch.ones(2, 32))",
    },
    "a gradient inside forward": {
        "forward": "x = x.clone().requires_grad_()\n"
        "        with torch.enable_grad():\n"
        "            (x,) = torch.autograd.grad(x.sin().sum(), x)\n"
        f"        return {BOTH}",
    },
    "an override of __call__": OVERRIDDEN,
    "an override of __call__ under torchao": OVERRIDDEN | {"quantize": TORCHAO},
    "an override of __call__ under PT2E": OVERRIDDEN | {"quantize": PT2E},
    "deterministic algorithms": {"quantize": f"{DYNAMIC}\ntorch.use_deterministic_algorithms(True)"},
}


def write(project, **parts):
    plain = {"rows": 16, "given": "x", "compared": "y", "quantize": DYNAMIC}
    plain |= {"part": None, "forward": f"return {BOTH}"}
    project.write("quantize.py", SCRIPT.format(**plain | parts))


@pytest.mark.parametrize("parts", KINDS.values(), ids=KINDS)
def test_the_output_is_the_scripts_own_and_a_layer_is_blamed(project, parts):
    write(project, **parts)
    session = project.analyze()
    report = report_of(session)
    assert report.failure is None
    assert not any("failed with" in note for note in report.conversions[0].notes)
    (run,) = report.conversions
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.02)
    assert project.printed_sqnr() > 19 or "low-sqnr" in {each.code for each in diagnostics_of(session)}


@pytest.mark.parametrize(
    "parts",
    [
        {"given": "iter(x.repeat(2, 1).split(16))", "forward": "return self.b(self.a(next(x)))"},
        {"quantize": f"{TORCHAO}\nquantized = torch.vmap(quantized)"},
    ],
    ids=["an iterator", "vmap"],
)
def test_an_input_that_cannot_be_replayed_is_left_to_the_script(project, parts):
    write(project, **parts)
    run = project.run()
    assert project.printed_sqnr() < 30
    assert run.output.sqnr_db is None
    assert any("no call of the model that it can replay" in note for note in run.notes)


def test_the_intervals_leave_out_an_output_without_error_too(project):
    write(project, **KINDS["an input that is passed on"])
    samples = project.run().samples
    ratio = sum(each.signal for each in samples) / sum(each.noise for each in samples)
    assert ratio == pytest.approx(10 ** (project.printed_sqnr() / 10), rel=0.01)


def test_fx_is_said_to_drop_an_override_of_call(project):
    write(project, **OVERRIDDEN, quantize=FX)
    assert "model-changed" in {each.code for each in diagnostics_of(project.analyze())}
    assert project.printed_sqnr() < 5


def test_a_generator_as_forward_is_not_taken_for_our_own_fault(project):
    write(project, forward=f"yield {BOTH}", compared="next(y)", quantize=TORCHAO)
    failure = report_of(project.analyze()).failure
    assert failure.kind != "internal"
    assert "Is its `forward` a generator" in failure.message
