"""Scripts that repair their models, against what they print."""

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.worker.scripts import analyze, runs_of, text_at, told, write_script

MODELS = """
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from qdqlint.repairs import *

INT4 = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(8))
EACH_LAYER = [tune_weight_range, round_weights, correct_bias]
batches = (torch.randn(128, 8).cumsum(1).exp().clamp(max=9) * torch.logspace(-1, 1, 8)).split(32)
original = nn.Sequential(nn.LayerNorm(8), *mlp()).eval()
original[1].weight.data[0] *= 20

def repaired(prepared, **steps):
    inputs = record_inputs(prepared)
    for batch in batches:
        prepared(batch)
    repair_prepared(prepared, inputs[:3], **steps)  # the repair
    return prepared

def exported():
    return prepare_pt2e(torch.export.export(original, batches[:1]).module(), xnnpack())

def in_place(*args, between=lambda model: None, dtype=torch.float32, **steps):
    model = copy.deepcopy(original).to(dtype)
    floats = float_weights(model)
    quantize_(model, INT4)
    between(model)
    if args:
        repair_quantized(model, floats, *args, **steps)  # the repair
    return model
"""


def assert_repaired(conversion, plain, keys):
    assert conversion.repairs.applied == keys
    assert text_at(conversion.repairs.applied_at).endswith("# the repair")
    assert not conversion.fingerprint.differs_from(plain.fingerprint)
    assert {step.outcome for step in conversion.history.steps} == {"kept"}
    assert [each.place for each in conversion.samples] == [each.place for each in plain.samples]
    assert not any(each.is_fitted and each.is_held_back for each in conversion.samples)
    assert any(each.is_held_back for each in conversion.samples)


def test_prepared_models(project):
    conversions = runs_of(
        project,
        MODELS
        + """
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

def traced():
    mapping = ao.get_default_qconfig_mapping("qnnpack").set_module_name("0", None)
    return prepare_fx(copy.deepcopy(original), mapping, batches[:1])

def stubbed():
    model = nn.Sequential(original[0], ao.QuantStub(), *original[1:], ao.DeQuantStub()).eval()
    for module in model[1:]:
        module.qconfig = ao.default_qconfig
    return ao.prepare(model)

for prepare, convert in (exported, convert_pt2e), (traced, convert_fx), (stubbed, ao.convert):
    compare(original, convert(repaired(prepare())), batches)
    compare(original, model := convert(repaired(prepare(), first=[equalize], each_layer=EACH_LAYER)), batches)
    compare(original, model, batches[3:])
""",
    )
    oracle = told(project.output)
    for index in range(3):
        plain, repaired = conversions[2 * index : 2 * index + 2]
        plain_db, repaired_db, unfitted_db = oracle[3 * index : 3 * index + 3]
        assert_repaired(repaired, plain, ("equalize", "weight-ranges", "rounding", "biases"))
        assert [plain.output.sqnr_db, repaired.output.sqnr_db] == pytest.approx(
            [plain_db, repaired_db], abs=0.1
        )
        assert (
            f"96 of the 128 compared inputs. The others alone give {unfitted_db:.1f} dB" in repaired.notes[-1]
        )
        # Against weights that were already rounded it would be exact, and against unequalized ones far off.
        weights_db = [each.weight_sqnr_db for each in repaired.layers if each.weight]
        assert 10 < min(weights_db) <= max(weights_db) < 70
        assert "script" not in [step.kind for step in repaired.history.steps]
        assert "rounding" in repaired.repairs.possible


def test_models_that_are_quantized_in_place(project):
    plain, repaired, called_before, half, half_repaired, changed_before, changed_after = conversions = (
        runs_of(
            project,
            MODELS
            + """
def spoil(model):
    model[0].weight.data.mul_(3)

steps = {"first": [smooth_modules], "each_layer": EACH_LAYER}
compare(original, in_place(), batches)
compare(original, in_place(iter(batches[:3]), **steps), batches)
compare(original, in_place(batches[:1], between=lambda x: x(batches[0]), rows=24, **steps), batches[:1])
halved = [each.bfloat16() for each in batches]
for args in (), (halved[:3],):
    compare(copy.deepcopy(original).bfloat16(), in_place(*args, dtype=torch.bfloat16, **steps), halved)
compare(original, in_place(batches[:3], between=spoil, **steps), batches)
spoil(model := in_place(batches[:3], **steps))
compare(original, model, batches)
""",
        )
    )
    assert [each.output.sqnr_db for each in conversions] == pytest.approx(told(project.output), abs=0.1)
    assert_repaired(repaired, plain, ("smooth", "weight-ranges", "rounding", "biases"))
    assert_repaired(half_repaired, half, repaired.repairs.applied)
    assert all(5 < each.weight_sqnr_db < 40 for each in repaired.layers)
    assert [each.is_held_back for each in called_before.samples] == [False] * 12 + [True] * 4
    for each in changed_before, changed_after:
        assert (each.history.steps[each.history.change.step].kind, each.history.change.layer) == (
            "script",
            "0",
        )


def test_the_inputs_setting_is_measured_after_the_repair(project):
    project.write(
        "data.py", "import torch\ndef inputs(): return torch.arange(256.0).sin().view(4, 8, 8).unbind()"
    )
    body = """
from data import inputs
model = in_place(inputs()[:3], each_layer=EACH_LAYER)
"""
    runs_of(project, f"{MODELS}{body}compare(original, model, inputs())")
    (oracle_db,) = told(project.output)
    (conversion,) = runs_of(project, MODELS + body, inputs="data.py:inputs")
    assert conversion.output.sqnr_db == pytest.approx(oracle_db, abs=0.1)
    assert sum(each.rows for each in conversion.samples if each.is_fitted) == 24
    assert (conversion.repairs.data, conversion.repairs.fitted_batches) == (None, 3)


OWN_COPY = """
def repair_quantized(model, floats, batches, *, each_layer=()):
    model(batches[0])
    model[2].bias = type(model[2].bias)(model[2].bias + 1 / len(each_layer))

def correct_bias(layer):
    pass
"""
BEFORE = """
from torchao.quantization import Int8WeightOnlyConfig, quantize_
import sys

batches, model = noise(4, 8), copy.deepcopy(original := mlp())
quantize_(model, Int8WeightOnlyConfig())
{}
compare(original, model, batches)
"""
REPAIR = "from qdq_repairs import *; repair_quantized(model, {{}}, batches[:1], each_layer={})"


def test_a_trial_imports_a_file_that_is_not_on_disk(project):
    session = analyze(project, BEFORE.format(""))
    ((path, text),) = session.record.report.sources.items()
    own = project.root / "qdq_repairs.py"

    def trial(steps):
        edited = text.replace("Config())\n", f"Config())\n{REPAIR.format(steps)}")
        return TrialRunner(session).execute({path: edited, str(own): OWN_COPY}, RunCallbacks())

    (tried,), failure = trial("[correct_bias]").conversions, trial("[]").failure
    assert not own.exists()
    assert failure.message.startswith("ZeroDivisionError")
    assert (failure.kind, failure.location.path) == ("raised", path)

    project.write(own.name, OWN_COPY)
    write_script(project, BEFORE.format(REPAIR.format("[correct_bias]")))
    report = project.analyze().record.report
    assert str(own) in report.sources
    assert tried.repairs.applied == ("biases",)
    assert tried.output.sqnr_db == pytest.approx(told(project.output)[-1], abs=0.1)
    assert not report.conversions[0].history.is_changed
