"""Runs that we start, and runs that end badly."""

import os
import signal

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import CancelledError, RunCallbacks
from tests.project import report_of
from tests.worker.scripts import analyze, text_at, write_script

QUANTIZE = "quantized = quantize(mlp(), noise(4, 8))\n"


def files_of(project):
    return sorted(path.name for path in project.root.rglob("*"))


def test_a_run_that_we_start_ends_at_the_milestone(project):
    body = "try:\n    quantized(torch.randn(4, 8))\nfinally:\n    print('unwound'), torch.save(1, 'model.pt')"
    session = analyze(project, QUANTIZE + body)
    asked_for = session.record.report.conversions
    (project.root / "model.pt").unlink()
    assert session.obstacle_to_rerun() is None

    printed = []
    session.refresh(RunCallbacks(output=printed.append))
    assert (session.record.until, session.record.report.conversions) == ("milestone", asked_for)
    assert "unwound" not in "".join(printed)
    assert files_of(project) == ["quantize.py"]


@pytest.mark.parametrize(
    "write", ["open('new', 'w')", "torch.save(1, 'new')", "os.makedirs('new/deep')", "os.symlink('a', 'new')"]
)
def test_a_save_measures_a_script_with_a_new_write_and_writes_nothing(project, write):
    session = analyze(project, QUANTIZE)
    before = session.record
    write_script(project, f"import os\n{write}\n{QUANTIZE}")
    session.refresh(RunCallbacks())
    assert session.record is not before
    assert session.staleness() is None
    assert files_of(project) == ["quantize.py"]


def test_a_script_that_writes_first_runs_on_save(project):
    session = analyze(project, f"torch.save(1, 'early.pt')\n{QUANTIZE}")
    assert session.obstacle_to_rerun() is None


def test_a_trial_runs_the_overlay_and_leaves_the_file(project):
    session = analyze(project, QUANTIZE)
    script = project.root / "quantize.py"
    text = script.read_text()
    edited = text.replace("noise(4, 8))", "noise(4, 8), xnnpack(is_per_channel=True))")
    (run,) = TrialRunner(session).execute({str(script): edited}, RunCallbacks()).conversions
    assert {layer.weight_qparams.granularity for layer in run.layers} == {"per-channel"}
    assert script.read_text() == text


def test_results_survive_a_segfault(project):
    crash = f"os.kill(os.getpid(), {signal.SIGSEGV.value})"
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    write_script(project, f"import os, resource\n{no_core}\n{QUANTIZE}{crash}")
    report = report_of(project.analyze())
    assert "SIGSEGV" in report.failure.message
    assert text_at(report.failure.location) == crash
    assert report.conversions[0].output.sqnr_db > 20


@pytest.mark.no_torch
def test_a_timeout_names_the_line(project):
    project.write("quantize.py", "import time\ntime.sleep(60)")
    failure = report_of(project.analyze(**{"timeout-s": 0.5})).failure
    assert (failure.kind, text_at(failure.location)) == ("timed out", "time.sleep(60)")


def test_cancelling_ends_the_script_and_the_worker_lives_on(project):
    project.write("quantize.py", "import os, time\nprint(f'pid {os.getpid()}')\ntime.sleep(60)")
    pids = []

    def cancel_once_running(text):
        if text.startswith("pid "):
            pids.append(int(text.split()[1]))
            observer.cancelled.set()

    observer = RunCallbacks(output=cancel_once_running)
    with pytest.raises(CancelledError):
        project.session().analyze(observer)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)
    assert analyze(project, QUANTIZE).record.report.conversions


def test_a_temporary_file_that_another_program_wrote_leaves_the_results_fresh(project):
    script = project.copy("healthy").root / "quantize.py"
    compiler = """
import pathlib, subprocess, tempfile
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["touch", f"{folder}/compiled"], check=True)
    pathlib.Path(folder, "compiled").read_bytes()
"""
    script.write_text(script.read_text() + compiler)
    assert project.analyze().staleness() is None
