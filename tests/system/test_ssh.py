"""The worker behind a real sshd, in an interpreter that has torch and nothing of ours."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from qdqlint.report.serialization import to_plain
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks, Workers
from tests.project import Project, report_of
from tests.session.processes import SLEEPER, assert_all_end, cancel, interrupt, pids_in
from tests.system.sshd import serving
from tests.worker.scripts import text_at

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sshd")) as words:
        yield words


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    venv = tmp_path_factory.mktemp("remote") / "their venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("qdqlint", "msgpack", ".pth")):
            (site / entry.name).symlink_to(entry)
    python = venv / "bin" / "python"
    for name in ("qdqlint", "msgpack"):
        assert subprocess.run([python, "-I", "-c", f"import {name}"], capture_output=True).returncode
    return str(python)


class Remote(Project):
    def __init__(self, folder, ssh, python):
        super().__init__(folder, Workers())
        self.there = folder.resolve() / "it's $HOME" / "far away"
        self.settings = {"launcher": ssh, "python": python, "path-map": {".": str(self.there)}}

    def sync(self):
        shutil.copytree(self.root, self.there, dirs_exist_ok=True)
        return self

    def session(self, script="quantize.py", **settings):
        return super().session(script, **self.settings | settings)


@pytest.fixture
def remote(tmp_path, ssh, bare_python):
    project = Remote(tmp_path, ssh, bare_python)
    yield project
    project.workers.close()


def test_a_remote_run_lands_on_the_local_lines(remote, monkeypatch):
    monkeypatch.setenv("LAPTOP_SECRET", "1")
    script = remote.copy("weight_range").root / "quantize.py"
    telling = (
        "import os\nprint('env', os.getenv('GAIN'), os.getenv('LAPTOP_SECRET'), 'SSH_CLIENT' in os.environ)\n"
    )
    script.write_text(script.read_text() + telling + "print('parent', os.getppid())\n")
    env = {"GAIN": "a 'b' $c", "OMP_NUM_THREADS": "1"}
    session = remote.sync().analyze(env=env)

    remote.check_markers(session)
    report = session.record.report
    assert report.conversions[0].output.sqnr_db == pytest.approx(remote.printed_sqnr(), abs=0.01)
    assert "env a 'b' $c None True" in remote.output
    assert "far away" not in repr(to_plain(session.record))
    assert sorted(os.listdir(remote.there)) == ["model.py", "quantize.py"]

    edited = script.read_text().replace("_config())", "_config(is_per_channel=True))")
    (trial,) = TrialRunner(session).execute({str(script): edited}, RunCallbacks()).conversions
    assert trial.output.sqnr_db > report.conversions[0].output.sqnr_db + 5

    script.write_text("import os\nprint('parent', os.getppid())\n")
    parent = remote.output.partition("parent ")[2].split()[0]
    remote.sync().analyze(env=env)
    assert f"parent {parent}\n" in remote.output, "the warm worker was not reused"


def test_every_ending_leaves_no_process_over_there(remote):
    remote.write("quantize.py", SLEEPER)
    remote.sync()
    assert_all_end(interrupt(remote.session(), cancel))

    failure = report_of(remote.analyze(**{"timeout-s": 1})).failure
    assert (failure.kind, failure.location.path) == ("timed out", str(remote.root / "quantize.py"))
    assert_all_end(pids_in(remote.output))

    def drop_the_connection(observer):
        os.kill(remote.workers._warm[1].pid, signal.SIGKILL)

    session = remote.session()
    assert_all_end(interrupt(session, drop_the_connection))
    assert "ended in the middle of the run" in session.failed.failure.message


def test_a_refused_login_is_said_in_the_words_of_ssh(remote, ssh):
    remote.write("quantize.py", "")
    failure = report_of(remote.analyze(launcher=[*ssh[:-1], "-oPubkeyAuthentication=no", "box"])).failure
    assert "status 255" in failure.message
    assert "Permission denied" in failure.message


def test_torchrun_behind_ssh(remote, ssh):
    remote.write(
        "quantize.py", "import os\nif os.environ['RANK'] == '1':\n    raise ValueError('no shard')\n"
    )
    launcher = [*ssh, "torchrun", "--nproc-per-node=2"]
    failure = report_of(remote.sync().analyze(launcher=launcher)).failure
    assert failure.message == "Rank 1: ValueError: no shard"
    assert failure.location.path == str(remote.root / "quantize.py")
    assert text_at(failure.location) == "raise ValueError('no shard')"
