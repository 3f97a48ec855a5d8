"""A subclass of `nn.Linear` that holds further layers, as an adapter does."""

import pytest

SCRIPT = """\
import copy
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, quantize_


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.down, self.up = nn.Linear(64, 32), nn.Linear(32, 64)

    def forward(self, x):
        return super().forward(x) + self.up(self.down(x))


torch.manual_seed(0)
model = nn.Sequential(Adapted(), nn.Linear(64, 64), nn.Linear(64, 64)).eval()
model[1].weight.data[:, 0] *= 20
model[0].weight.data[0] = model[0].bias.data[0] = model[0].up.weight.data[0] = 0
quantized = copy.deepcopy(model)
quantize_(quantized, IntxWeightOnlyConfig(torch.int4, PerAxis(0)){chooser})
want, got = (torch.cat([each(x) for x in torch.eye(64).split(16)]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""


def test_its_own_weight_counts_where_it_stays_in_float(project):
    project.write("quantize.py", SCRIPT.format(chooser=', lambda module, name: name == "2"'))
    sizes = {layer.fqn: layer.weight_bytes for layer in project.run().layers if not layer.quantized}

    assert sizes == {"0": 64 * 64 * 4, "0.down": 64 * 32 * 4, "0.up": 64 * 32 * 4, "1": 64 * 64 * 4}


@pytest.mark.system
def test_exceptions_leave_the_inner_layers_in_float_as_a_plain_config_does(project, fix):
    project.write("quantize.py", SCRIPT.format(chooser=""))
    assert not any(layer.left_in_float for layer in project.run().layers)
    before_db = project.printed_sqnr()

    status, _ = fix("--max-size", "+3KB", "--no-repairs")

    assert status == 0
    assert "FqnToConfig" in (project.root / "quantize.py").read_text()
    assert [layer.fqn for layer in project.run().layers if not layer.quantized] == ["0.down", "0.up"]
    assert project.printed_sqnr() > before_db + 6
