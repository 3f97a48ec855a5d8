"""A warm worker only saves time."""

import sys

import pytest

from qdqlint.session.workers import CancelledError, RunCallbacks, Workers
from tests.project import Project, report_of
from tests.session.processes import assert_all_end

TELLS_ITS_WORKER = "import gc, os\nprint('started by', os.getppid() if gc.get_freeze_count() else 0)\n"
NEW_INTERPRETER = 0


def starter_of(project, **settings):
    project.analyze(**settings)
    return int(project.output.partition("started by")[2].split()[0])


@pytest.fixture
def own(tmp_path):
    """A project whose worker has not imported torch."""
    project = Project(tmp_path, Workers(idle_s=1))
    yield project
    project.workers.close()


def test_warm_and_cold_runs_give_identical_reports_also_after_an_edit(project):
    model = (
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(8, {0}), nn.Linear({0}, 4))\n"
    )
    project.write(
        "quantize.py",
        """
        import torch
        from torch.ao import quantization
        from model import build

        torch.manual_seed(0)
        model = quantization.QuantWrapper(build()).eval()
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model)
        for _ in range(2):
            prepared(torch.randn(16, 8))
        quantization.convert(prepared)(torch.randn(16, 8))
        """,
    )
    warm, reports = project.workers, []
    for width in (16, 32):  # The file keeps its size, and likely its second, which fools a bytecode cache.
        project.write("model.py", model.format(width))
        for project.workers in (warm, Workers(warm=False)):
            reports.append(report_of(project.analyze()))
    assert reports[0].failure is None
    assert reports[0] == reports[1]
    assert reports[2] == reports[3]
    assert reports[0].conversions[0].output.sqnr_db != reports[2].conversions[0].output.sqnr_db


def test_an_idle_worker_exits_and_the_next_run_gets_a_new_one(own):
    own.write("quantize.py", TELLS_ITS_WORKER)
    worker = starter_of(own)
    assert worker != NEW_INTERPRETER
    assert_all_end([worker])
    assert starter_of(own) not in (worker, NEW_INTERPRETER)


@pytest.mark.no_torch
def test_a_cancel_before_the_run_has_started_keeps_the_worker(project):
    project.write("quantize.py", TELLS_ITS_WORKER)
    worker, observer = starter_of(project), RunCallbacks()
    observer.cancelled.set()
    with pytest.raises(CancelledError):
        project.session().analyze(observer)
    assert starter_of(project) == worker != NEW_INTERPRETER


def test_a_script_that_steers_its_imports_gets_an_interpreter_of_its_own(own):
    own.write("quantize.py", TELLS_ITS_WORKER + "os.environ['OMP_NUM_THREADS'] = '1'\n")
    assert starter_of(own) == NEW_INTERPRETER
    assert own.output.count("started by") == 1


STEERS = "import os\nos.environ['TUNING'] = 'the helper'\n"
PRINTS_TUNING = "import tuned\nprint('tuned by', tuned.TUNING)\n"
QUANTIZES = """
import torch
torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))(torch.ones(2, 4))
"""


@pytest.fixture
def with_library(tmp_path):
    """The settings for a library, `tuned`, that reads a variable on import."""
    (site := tmp_path / "site-packages").mkdir()
    (site / "tuned.py").write_text("import os\nTUNING = os.environ.get('TUNING', 'default')\n")
    return {"env": {"PYTHONPATH": str(site)}}


@pytest.mark.parametrize(
    "imports",
    [
        "import tools.helper",
        "from tools import helper",
        "import tools.relay",
        "def f():\n    import tools.helper\nf()",
    ],
)
def test_a_script_whose_helper_steers_its_imports_starts_once(own, with_library, imports):
    own.write("tools/helper.py", STEERS)
    own.write("tools/relay.py", "from . import helper")
    own.write("quantize.py", f"{TELLS_ITS_WORKER}{imports}\n{PRINTS_TUNING}")
    for _ in range(2):
        assert starter_of(own, **with_library) == NEW_INTERPRETER
        assert own.output.count("started by") == 1
        assert "tuned by the helper" in own.output


def test_a_script_is_warm_again_once_its_helper_stops_steering(own):
    own.write("quantize.py", TELLS_ITS_WORKER + "import helper")
    own.write("helper.py", "import sys\nsys.path.append('lib')")
    assert starter_of(own) == NEW_INTERPRETER
    own.write("helper.py", "")
    assert starter_of(own) != NEW_INTERPRETER


def test_a_helper_that_never_runs_before_the_conversion_costs_one_new_interpreter(project):
    project.write("helper.py", STEERS)
    project.write("quantize.py", f"{TELLS_ITS_WORKER}{QUANTIZES}def upload():\n    import helper\nupload()")
    assert starter_of(project) == NEW_INTERPRETER
    assert starter_of(project) != NEW_INTERPRETER
    assert report_of(project.analyze()).failure is None


@pytest.mark.parametrize(
    ("helper", "words"),
    [
        (STEERS, "changed the variable TUNING"),
        (
            "from os import environ as variables\nvariables['TUNING'] = 'the helper'",
            "changed the variable TUNING",
        ),
        ("from sys import path\npath.insert(0, 'lib')", "put another `tuned` on the import path"),
    ],
)
def test_a_change_that_the_text_did_not_show_is_reported_and_not_run_again(own, with_library, helper, words):
    own.write("helper.py", helper)
    own.write("lib/tuned.py", "TUNING = 'the helper'")
    own.write("quantize.py", PRINTS_TUNING)
    own.analyze(**with_library)  # The worker now holds the library.

    own.write("quantize.py", f"{TELLS_ITS_WORKER}__import__('helper')\n{PRINTS_TUNING}")
    assert words in report_of(own.analyze(**with_library)).failure.message
    assert own.output.count("started by") == 1
    for _ in range(2):
        assert report_of(own.analyze(**with_library)).failure.kind == "no quantization"
        assert "tuned by the helper" in own.output


def test_a_change_after_all_that_was_imported_ahead_is_no_fault(own, with_library):
    own.write("helper.py", STEERS)
    own.write("quantize.py", f"import tuned\n{TELLS_ITS_WORKER}__import__('helper')")
    assert report_of(own.analyze(**with_library)).failure.kind == "no quantization"
    assert "started by 0" not in own.output


def test_no_fork_follows_a_library_that_starts_a_thread(own, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    thread = "threading.Thread(target=time.sleep, args=(60,), daemon=True)"
    (site / "busy.py").write_text(f"import threading, time\n{thread}.start()\n")
    own.write("quantize.py", "import busy\n" + TELLS_ITS_WORKER)
    assert starter_of(own, env={"PYTHONPATH": str(site)}) == NEW_INTERPRETER


def test_other_systems_get_a_new_interpreter(own, monkeypatch):
    own.write("quantize.py", TELLS_ITS_WORKER)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert starter_of(own) == NEW_INTERPRETER
