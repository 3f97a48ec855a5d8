"""Every flow on the oldest libraries that we support."""

import subprocess

import pytest

from qdqlint.session.fixing import Fixer, goal_of
from qdqlint.session.workers import Observer, Workers
from tests.project import Project, report_of
from tests.system import oldest
from tests.system.flow_scripts import MODEL, SCRIPTS

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def old_workers():
    shared = Workers()
    yield shared
    shared.close()


@pytest.fixture
def project(tmp_path, old_workers):
    project = Project(tmp_path, old_workers)
    project.write("model.py", MODEL)
    return project


@pytest.fixture
def settings():
    return {"python": str(oldest.python()), "env": oldest.KEEPS_BYTECODE}


@pytest.mark.parametrize("flow", SCRIPTS)
def test_a_flow_is_measured_and_fixed(flow, project, settings):
    script = project.write("quantize.py", SCRIPTS[flow])
    session = project.analyze(**settings)
    report = report_of(session)
    assert report.failure is None, project.output
    (run,) = report.runs
    assert (run.flow, run.notes) == (flow, ())
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    if flow != "pt2e":  # That quantizer gives each row a scale of its own.
        assert max(run.layers, key=lambda layer: layer.impact or 0).fqn == "middle"

    target_db = project.printed_sqnr() + 3
    outcome = Fixer(session, goal_of(session.settings, target_db, None), Observer()).search()
    assert outcome.reached, outcome.summary
    (edit,) = outcome.edits
    script.write_text(edit.after)
    project.analyze(**settings)
    assert project.printed_sqnr() >= target_db


@pytest.mark.parametrize(
    ("config", "inputs"),
    [("Int8WeightOnlyConfig", []), ("Int8DynamicActivationInt8WeightConfig", [("int8", "per-token")])],
)
def test_the_int8_tensors_that_later_releases_dropped_are_understood(config, inputs, project, settings):
    script = f"""
        import torch
        from model import load
        from torchao.quantization import {config}, quantize_

        (reference, batches), (model, _) = load(), load()
        quantize_(model, {config}())
        batch = torch.cat(batches)
        model(batch)
        want, got = reference.first(batch), model.first(batch)
        print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
    """
    project.write("quantize.py", script)
    first = project.run(**settings).layers_by_name()["first"]
    assert (first.weight_qparams.dtype, first.weight_qparams.granularity) == ("int8", "per-channel")
    assert [(each.dtype, each.granularity) for each in first.input_qparams] == inputs
    assert first.local_sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.05)


def test_every_file_of_ours_compiles_on_the_oldest_python():
    compiling = (
        "import sys, pathlib; [compile(pathlib.Path(p).read_bytes(), p, 'exec') for p in sys.argv[1:]]"
    )
    files = list((oldest.ROOT / "lsp_server").rglob("*.py"))
    assert files
    subprocess.run([oldest.python(), "-W", "error", "-c", compiling, *files], check=True)


def test_dynamo_traces_through_our_wrappers(project, settings):
    script = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.nn.Softmax(dim=0)(x)

        print("traced", torch.compile(Net(), backend="eager", fullgraph=True)(torch.ones(4)).tolist())
    """
    project.write("quantize.py", script)
    project.analyze(**settings)
    assert "traced [0.25, 0.25, 0.25, 0.25]" in project.output
