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
