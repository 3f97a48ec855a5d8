"""A warm worker keeps a large float model's outputs for the trials that follow a run."""

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from qdqlint.worker.capture import kept_file

SCRIPT = """\
import copy
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, quantize_
from qdqlint.worker.analysis import compute_budget

compute_budget._LARGE_WEIGHTS = compute_budget._REUSED_WEIGHTS = compute_budget._MACS_PER_BATCH = 1

class Net(nn.Sequential):
    def forward(self, x):
        print("float pass" if type(self[1].weight) is nn.Parameter else "quantized pass", flush=True)
        return super().forward(x)

torch.manual_seed(0)
original = Net(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).eval()
batches = torch.randint(64, (8, 4, 5))
model, other = copy.deepcopy(original), copy.deepcopy(original)
other[3].bias.data += 0.1
quantize_(model, IntxWeightOnlyConfig(torch.int4))
with torch.no_grad():
    want, got = (each[3](each[2](each[1](each[0](batches)))) for each in (original, model))
    print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.4f} dB", flush=True)
    for x in batches:
        CALLS
"""


def trial_of(project, session, old, new):
    """Its conversion, and the float passes that it made. The script prints the true SQNR."""
    ((path, text),), printed = session.record.report.sources.items(), []
    report = TrialRunner(session).execute({path: text.replace(old, new)}, RunCallbacks(output=printed.append))
    project.output = "".join(printed)
    (conversion,) = report.conversions
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.001)
    return conversion, project.output.count("float pass")


@pytest.mark.parametrize(("calls", "scripts_own"), [("original(x), model(x)", 1), ("model(x)", 0)])
def test_a_trial_runs_the_float_model_on_one_batch(project, calls, scripts_own):
    project.write("quantize.py", SCRIPT.replace("CALLS", calls))
    session = project.analyze()

    trial, passes = trial_of(project, session, "int4", "int6")

    assert passes == scripts_own + 1
    assert not trial.fingerprint.differs_from(session.record.report.conversions[0].fingerprint)


def test_an_edit_that_changes_the_float_model_gets_new_outputs(project):
    project.write("quantize.py", SCRIPT.replace("CALLS", "model(x)"))
    session = project.analyze()

    trial, passes = trial_of(project, session, "model, other =", "original[3].bias.data += 1\nmodel, other =")

    assert passes == 8
    assert trial.fingerprint.differs_from(session.record.report.conversions[0].fingerprint)
    trial_of(project, session, "int4", "int6")


def test_the_outputs_of_another_model_are_not_kept_for_the_float_ones(project):
    calls = "(other if x.equal(batches[3]) else original)(x), model(x)"
    project.write("quantize.py", SCRIPT.replace("CALLS", calls))
    trial_of(project, project.analyze(), "int4", "int6")


def test_only_whole_entries_that_fit_are_seen(monkeypatch):
    monkeypatch.setattr(kept_file, "_MOST_BYTES", 200)
    monkeypatch.setattr(kept_file, "is_in_memory", lambda folder: False)
    file = kept_file.KeptFile()
    file.start_anew()
    entries = [file.append(label, [memoryview(label.encode() * 40)]) for label in "abcd"]
    assert entries.pop() is None
    file.approve(entries[0])
    file.approve(entries[2])

    assert [each.label for each in file.approved()] == ["a", "c"]
    file.read_into(entries[2], [memoryview(data := bytearray(40))])
    assert data == b"c" * 40
    file.start_anew()
    assert not list(file.approved())
