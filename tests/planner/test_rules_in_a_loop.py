"""A loop that names every layer stands in for a global config, so a new default is written into it."""

import pytest

SCRIPT = """\
import torch
from torch import nn
{imports}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).eval()
for layer in model[0], model[2]:
    layer.weight.data[0] = 0
    layer.weight.data[0, 0] = 30
model[2].weight.data[1:, 0] = model[4].weight.data[:, 0] = 0
batches = torch.randn(8, 16, 16) * (torch.arange(16) > 0)
model[0].bias.data[0] = 0
config = {config}
for name in ("0", "2", "4"):
    config.set_module_name(name, {rule})
prepared = {prepare}
for batch in batches[:4]:
    prepared(batch)
quantized = {convert}(prepared)
want, got = (torch.cat([each(batch) for batch in batches[4:]]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""
FX = {
    "imports": "from torch.ao import quantization as tq\nfrom torch.ao.quantization import quantize_fx",
    "config": "tq.QConfigMapping()",
    "rule": "tq.default_qconfig",
    "prepare": "quantize_fx.prepare_fx(model, config, (batches[0],))",
    "convert": "quantize_fx.convert_fx",
}
PT2E = {
    "imports": "from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnn\n"
    "from torchao.quantization.pt2e import quantize_pt2e",
    "config": "xnn.XNNPACKQuantizer()",
    "rule": "xnn.get_symmetric_quantization_config()",
    "prepare": "quantize_pt2e.prepare_pt2e(torch.export.export(model, (batches[0],)).module(), config)",
    "convert": "quantize_pt2e.convert_pt2e",
}


@pytest.mark.system
@pytest.mark.parametrize("parts", [FX, PT2E], ids=["fx", "pt2e"])
def test_the_loop_gets_the_new_default(project, fix, parts):
    project.write("quantize.py", SCRIPT.format(**parts))
    project.run()
    before_db = project.printed_sqnr()
    fix("--no-repairs")
    layers, text = project.run().layers, (project.root / "quantize.py").read_text()

    assert {x.weight_qparams.granularity for x in layers if x.weight_qparams} == {"per-channel"}
    assert text.count("set_module_name") == 1
    assert project.printed_sqnr() > before_db + 6
