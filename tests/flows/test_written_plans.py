"""Two plans in a row for each flow with observers. The script tells each layer's real format."""

import json

import pytest

from qdqlint.rules.fix_types import SetConfig
from tests.flows.test_eager import analyze, apply, spelled

MODEL = """
model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(8))).eval()
x = torch.randn(4, 32)
"""
PT2E = """
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
prepared = prepare_pt2e(
    torch.export.export(model, (x,)).module(),
    xnn.XNNPACKQuantizer().set_global(xnn.get_symmetric_quantization_config()),
)
prepared(x)
quantized = convert_pt2e(prepared)
weights = [node.args[1] for node in quantized.graph.nodes if "linear" in str(node.target)]
formats = [node.args[-2] if node.args else None for node in weights]
"""
SCHEMES = """
weights = [layer.weight for layer in map(quantized.get_submodule, "01234567")]
formats = ["channel" in str(each().qscheme()) if callable(each) else None for each in weights]
"""
FX = """
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
prepared = prepare_fx(model, tq.QConfigMapping().set_global(tq.default_qconfig), (x,))
prepared(x)
quantized = convert_fx(prepared)
"""
DYNAMIC = "quantized = tq.quantize_dynamic(model, {nn.Linear})\n"
SHOW = "quantized(x)\nopen('formats.json', 'w').write(json.dumps(formats))\n"


def plan(keys_by_digits, *default):
    return SetConfig(0, {name: keys for names, keys in keys_by_digits.items() for name in names}, default)


BY_CHANNEL = [
    (plan({"01235": ("per-channel",)}), [True] * 4 + [False, True, False, False]),
    (plan({"1246": ("float",)}), [True, None, None, True, None, True, None, False]),
]
BY_WIDTH = [
    (
        plan({"0123": ("int8-weights",), "7": ("min-max", "int4-weights")}, "min-max", "int6-weights"),
        [127] * 4 + [31] * 3 + [7],
    ),
    (
        plan({"1246": ("float",), "0": ("int5-weights",)}, "percentile"),
        [15, None, None, 127, None, 31, None, 7],
    ),
]


@pytest.mark.system
@pytest.mark.parametrize(
    ("script", "steps"),
    [(PT2E, BY_WIDTH), (FX + SCHEMES, BY_CHANNEL), (DYNAMIC + SCHEMES, BY_CHANNEL)],
    ids=["pt2e", "fx", "eager"],
)
def test_each_layer_gets_its_format_from_a_loop_that_the_next_plan_updates(project, script, steps):
    session = analyze(project, MODEL, script, SHOW)
    for fix, expected in steps:
        session = apply(project, spelled(session, fix))
        text = (project.root / "quantize.py").read_text()
        assert json.loads((project.root / "formats.json").read_text()) == expected, text
        assert "for layer_name in " in text
        assert "with_activations(with_activations(" not in "".join(text.split())


DECODER = """
layers = nn.Conv2d(3, 8, 1), nn.ConvTranspose2d(8, 8, 2), nn.PReLU(8)
model = nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub())
x = torch.randn(4, 3, 8, 8)
model.eval()
"""
EAGER = """
model.qconfig = tq.default_qconfig
prepared = tq.prepare(model)
prepared(x)
quantized = tq.convert(prepared)
"""


@pytest.mark.parametrize("script", [FX, EAGER], ids=["fx", "eager"])
@pytest.mark.parametrize("exceptions", [{}, {"2": ("histogram",)}], ids=["alone", "with its own observer"])
def test_a_per_channel_default_spares_a_transposed_convolution_and_a_prelu(project, script, exceptions):
    session = analyze(project, DECODER, script, SCHEMES.replace("01234567", "12"), SHOW)
    apply(project, spelled(session, plan(exceptions, "per-channel")))
    assert json.loads((project.root / "formats.json").read_text()) == [True, False]
