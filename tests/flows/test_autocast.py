"""Scripts that run their models under `torch.autocast`."""

import subprocess
import sys

import pytest

from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, printed_sqnr, report_of
from tests.system.flow_scripts import MODEL, SCRIPTS

DYNAMIC = """
import torch
from model import evaluate, load

model, batches = load()
evaluate(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}), batches)
"""
DYNAMIC_FX = SCRIPTS["fx"].replace("default_qconfig", "default_dynamic_qconfig")
FLOWS = {**SCRIPTS, "dynamic": DYNAMIC, "dynamic fx": DYNAMIC_FX}
AUTOCAST = 'torch.autocast("cpu", torch.bfloat16)'
EVALUATING = MODEL.replace(
    "with torch.no_grad():\n        want", f"with torch.no_grad(), {AUTOCAST}:\n        want"
)
IN_FORWARD = MODEL.replace("    def forward", f"    @{AUTOCAST}\n    def forward")
HALF_INPUTS = EVALUATING.replace("torch.randn(16, 32)", "torch.randn(16, 32).bfloat16()")


def assert_is_measured_and_fixed(project):
    session = project.analyze()
    report = report_of(session)
    assert report.failure is None, project.output
    (run,) = report.conversions
    assert run.notes == ()
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert "model-changed" not in [each.code for each in diagnostics_of(session)]
    assert all(layer.local_sqnr_db and layer.impact is not None for layer in run.layers if layer.weight_bytes)

    target_db = project.printed_sqnr() + 3
    outcome = Fixer(session, goal_of(session.settings, target_db), RunCallbacks()).search()
    assert outcome.reached, outcome.summary
    for edit in outcome.edits:
        project.write(edit.path, edit.after)
    plain = subprocess.run([sys.executable, "quantize.py"], cwd=project.root, capture_output=True, text=True)
    assert printed_sqnr(plain.stdout) >= target_db


@pytest.mark.parametrize("flow", FLOWS)
def test_models_that_are_evaluated_under_it(flow, project):
    project.write("model.py", EVALUATING)
    project.write("quantize.py", FLOWS[flow])
    assert_is_measured_and_fixed(project)


@pytest.mark.parametrize("flow", FLOWS)
def test_a_script_that_runs_under_it_as_a_whole(flow, project):
    project.write("model.py", f"{MODEL}\n{AUTOCAST}.__enter__()")
    project.write("quantize.py", FLOWS[flow])
    assert_is_measured_and_fixed(project)


@pytest.mark.parametrize("model", [IN_FORWARD, HALF_INPUTS], ids=["in forward", "half inputs"])
def test_layers_whose_inputs_fit_their_weights_only_under_it(model, project):
    project.write("model.py", model)
    project.write("quantize.py", SCRIPTS["torchao"])
    assert_is_measured_and_fixed(project)


@pytest.mark.parametrize("flow", ["pt2e", "fx", "eager"])
def test_only_calibration_runs_under_it(flow, project):
    project.write("model.py", MODEL)
    project.write("quantize.py", f"import torch{SCRIPTS[flow]}")
    project.replace("quantize.py", "prepared(batch)", f"{AUTOCAST}(prepared)(batch)")
    assert_is_measured_and_fixed(project)


def test_a_forward_that_is_wrapped_in_it_after_the_conversion(project):
    """As Accelerate's `prepare` does, and so transformers' `Trainer`. Here it costs more than int8."""
    script = f"""
        import copy, types, torch
        from torch import nn
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8))
        reference[0].bias.data += 100
        quantize_(model := copy.deepcopy(reference), Int8WeightOnlyConfig())
        x = torch.randn(64, 64)
        for each in (reference, model):
            each.forward = types.MethodType({AUTOCAST}(type(each).forward), each)
        want, got = reference(x).float(), model(x).float()
        print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
    """
    project.write("quantize.py", script)
    assert project.run().output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert project.printed_sqnr() < 30


def test_batches_that_are_handed_over_under_it(project):
    project.write("model.py", f"{HALF_INPUTS}\n\ndef batches():\n    return load()[1]")
    script = project.write("quantize.py", f"import torch, qdqlint{SCRIPTS['torchao']}").name
    project.replace(script, "quantize_(model", f"with {AUTOCAST}:\n    quantize_(model")
    run = project.run(inputs="model.py:batches")
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)

    compare = "print('compared', qdqlint.compare(load()[0], model, batches).run.output.sqnr_db)"
    project.replace(script, "\nevaluate(", f"\n    {compare}\nevaluate(")
    project.analyze()
    compared_db = float(project.output.split("compared")[1].split()[0])
    assert compared_db == pytest.approx(project.printed_sqnr(), abs=0.1)


def test_an_overflow_that_only_its_float16_has(project):
    """torchao multiplies by the integer weights before it scales the result."""
    script = """
        import torch
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(256, 8))  # expect: non-finite 0
        x = 100 * torch.randn(4, 256)
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            assert model(x).isfinite().all()
            quantize_(model, Int8WeightOnlyConfig())
            assert not model(x).isfinite().all()
        assert model(x).isfinite().all()
    """
    project.write("quantize.py", script)
    project.check_markers(project.analyze())
