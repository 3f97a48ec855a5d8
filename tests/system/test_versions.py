"""Every flow on the oldest and on the newest libraries that we support."""

import re
import subprocess

import pytest

from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.workers import RunCallbacks, Workers
from tests.project import Project, report_of
from tests.system.environments import KEEPS_BYTECODE, NEWEST, OLDEST, ROOT
from tests.system.flow_scripts import EAGER, MODEL, SCRIPTS

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", params=[OLDEST, NEWEST], ids=lambda each: each.name)
def environment(request):
    return request.param


@pytest.fixture(scope="module")
def workers(environment):
    shared = Workers()
    yield shared
    shared.close()


@pytest.fixture
def project(tmp_path, workers):
    project = Project(tmp_path, workers)
    project.write("model.py", MODEL)
    return project


@pytest.fixture
def settings(environment):
    return {"python": str(environment.python), "env": KEEPS_BYTECODE}


def only_on(environment):
    return pytest.mark.parametrize("environment", [environment], ids=[environment.name], indirect=True)


def assert_is_fixed(project, session, settings):
    target_db = project.printed_sqnr() + 3
    outcome = Fixer(session, goal_of(session.settings, target_db, None), RunCallbacks()).search()
    assert outcome.reached, outcome.summary
    (edit,) = outcome.edits
    project.write("quantize.py", edit.after)
    project.analyze(**settings)
    assert project.printed_sqnr() >= target_db


@pytest.mark.parametrize("flow", SCRIPTS)
def test_a_flow_is_measured_and_fixed(flow, project, settings):
    project.write("quantize.py", SCRIPTS[flow])
    session = project.analyze(**settings)
    report = report_of(session)
    assert report.failure is None, project.output
    (run,) = report.conversions
    assert (run.flow, run.notes) == (flow, ())
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    if flow != "pt2e":  # That quantizer gives each row a scale of its own.
        assert max(run.layers, key=lambda layer: layer.impact or 0).fqn == "middle"
    assert_is_fixed(project, session, settings)


@only_on(OLDEST)
def test_a_fix_does_not_bring_in_a_deprecated_version_of_a_config(project, settings):
    project.write("quantize.py", SCRIPTS["torchao"])
    assert_is_fixed(project, project.analyze(**settings), settings)
    assert "version=2" in (project.root / "quantize.py").read_text()
    assert "version 1 of" not in project.output


@only_on(NEWEST)
def test_a_loader_whose_workers_come_from_a_fork_server(project, settings):
    """Python 3.14's default. Each of them imports the script again."""
    script = """
        import multiprocessing

        from model import evaluate, load
        from torch.ao.quantization import convert, default_qconfig, fuse_modules, prepare
        from torch.utils.data import DataLoader


        def doubled(batch):
            return 2 * batch


        if __name__ == "__main__":
            print("started by", multiprocessing.get_start_method())
            model, batches = load(stubs=True)
            batches = list(DataLoader(batches, batch_size=None, collate_fn=doubled, num_workers=1))
            model = fuse_modules(model, [["first", "relu"], ["middle", "second_relu"]])
            model.qconfig = default_qconfig
            prepared = prepare(model)
            for batch in batches:
                prepared(batch)
            evaluate(convert(prepared), batches)
    """
    project.write("quantize.py", script)
    session = project.analyze(**settings)
    assert "started by forkserver" in project.output
    (run,) = report_of(session).conversions
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert_is_fixed(project, session, settings)


@only_on(NEWEST)
def test_we_cause_no_warning(project, environment, monkeypatch):
    def kinds(output):
        return set(re.findall(r"\b\w+Warning: .*", output))

    env = {**KEEPS_BYTECODE, "PYTHONWARNINGS": "default"}
    script = project.write("quantize.py", EAGER)
    project.run(python=str(environment.python), env=env)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    plain = subprocess.run([environment.python, script], capture_output=True, text=True, check=True)
    assert kinds(project.output) == kinds(plain.stderr) != set()


def test_a_buffer_with_half_a_character_still_has_its_comments(environment):
    """An editor may send a lone surrogate, which the tokenizer refuses since Python 3.12."""
    asking = r"""
from qdqlint.source.text import Source
print(Source('a = "\ud83d"\nb = 1  # qdqlint: ignore').ignores(2, "low-sqnr"))
"""
    answer = subprocess.check_output([environment.python, "-c", asking], cwd=ROOT / "lsp_server", text=True)
    assert answer == "True\n"


@only_on(OLDEST)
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


def test_every_file_of_ours_compiles_without_a_warning(environment):
    compiling = (
        "import sys, pathlib; [compile(pathlib.Path(p).read_bytes(), p, 'exec') for p in sys.argv[1:]]"
    )
    files = list((ROOT / "lsp_server").rglob("*.py"))
    assert files
    subprocess.run([environment.python, "-W", "error", "-c", compiling, *files], check=True)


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
