"""A large model's layers are measured on few batches, and its output is taken from the script's own calls."""

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks

SCRIPT = """\
import copy
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from qdqlint.worker.analysis import compute_budget

compute_budget._LARGE_WEIGHTS = compute_budget._REUSED_WEIGHTS = compute_budget._MACS_PER_BATCH = 1
passes = []

class Net(nn.Sequential):
    def forward(self, x):
        passes.append(1)
        return super().forward(x)

torch.manual_seed(0)
original = Net(nn.Linear(32, 32), nn.Dropout(0.5), nn.Linear(32, 8)).eval()
batches = [torch.randn(4, 32) * 2**index for index in range(8)]
model, other = copy.deepcopy(original), copy.deepcopy(original)
other[0].weight.data *= 2
quantize_(model, Int8WeightOnlyConfig())
with torch.no_grad():
    want = torch.cat([original[2](original[0](x)) for x in batches])
    got = torch.cat([model[2](model[0](x)) for x in batches])
    print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.4f} dB")
    for x in batches:
        CALLS
print("passes", len(passes))
"""


@pytest.mark.parametrize(
    ("calls", "most_passes"),
    [
        ("original(x), model(x)", 26),
        ("model(x), original(x)", 26),
        ("model(x).zero_()", 26),
        ("other(x), model(x)", None),
    ],
)
def test_the_output_is_that_of_all_batches_whatever_the_script_calls(project, calls, most_passes):
    project.write("quantize.py", SCRIPT.replace("CALLS", calls))
    session = project.analyze()
    (conversion,), expected_db = session.record.report.conversions, project.printed_sqnr()
    assert conversion.output.sqnr_db == pytest.approx(expected_db, abs=0.01)
    assert sum(each.rows for each in conversion.samples) == 32
    assert any("on 2 of the 8 batches" in note for note in conversion.notes)
    assert all(layer.impact and layer.planning_losses.squared_error for layer in conversion.layers)
    # The script's 16 and two for each batch would be 32.
    assert not most_passes or int(project.output.split("passes")[-1].split()[0]) <= most_passes

    (trial,) = TrialRunner(session).execute({}, RunCallbacks()).conversions
    assert trial.output.sqnr_db == pytest.approx(expected_db, abs=0.01)
    assert not trial.fingerprint.differs_from(conversion.fingerprint)
    assert [x.is_held_back for x in trial.samples] == [x.is_held_back for x in conversion.samples]


LARGE_WITHOUT_A_PASS = """\
from qdqlint.worker.analysis import candidate_batches, candidates, compute_budget

compute_budget._LARGE_WEIGHTS = compute_budget._MACS_PER_BATCH = candidate_batches._MOST_EXACT_MACS = 1
candidates.ShadowRun.add = candidates.ShadowRun.add_without_probes = None
"""
GATED = """\
import copy
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 128)
        self.gate, self.up, self.down = nn.Linear(128, 512), nn.Linear(128, 512), nn.Linear(512, 24)
        self.up.weight.data[:, 5] *= 6
        self.table.weight.data[:, 40:] /= 4

    def forward(self, ids):
        x = self.table(ids)
        return self.down(self.gate(x).sigmoid() * self.up(x))

def quantized(dtype, group, *names):
    model = copy.deepcopy(original)
    quantize_(model, IntxWeightOnlyConfig(dtype, PerGroup(group)), lambda _, name: name in names)
    return model

torch.manual_seed(0)
original, batches = Net().eval().requires_grad_(False), torch.randint(200, (8, 16, 16))
"""


@pytest.mark.torch
def test_formats_are_scored_without_a_pass_of_their_own(project):
    import torch

    calls = 'model = quantized(torch.int4, 128, "table", "gate", "up")\nfor x in batches:\n    model(x)\n'
    project.write("quantize.py", LARGE_WITHOUT_A_PASS + GATED + calls)
    layers = project.analyze().record.report.conversions[0].layers_by_name()
    assert layers["gate"].input_group == layers["up"].input_group == "gate"

    exec(GATED, plain := {})
    reference = plain["original"](plain["batches"])

    def error(*config):
        return (plain["quantized"](*config)(plain["batches"]) - reference).square().sum().item()

    for name in ("table", "up"):
        for key, dtype, group in [("int4-g32", torch.int4, 32), ("int6-g64", torch.int6, 64)]:
            expected = error(dtype, group, name) / error(torch.int4, 128, name)
            assert layers[name].candidate(key).ratios.squared_error == pytest.approx(expected, rel=0.2)
