"""A launcher that stays on this machine. `env -i` passes its words on as srun and docker do, unparsed."""

import dataclasses
import re
import shutil
import subprocess
import sys
import time

import pytest

from qdqlint.report import Failure, Location, Report
from qdqlint.report.messages import MeasureSettings, Request
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.remote import paths
from qdqlint.session.remote.launcher import launcher_of, torchrun_of
from qdqlint.session.target import interpreter
from qdqlint.session.workers import RunCallbacks, Workers, host
from qdqlint.settings import Settings, SettingsError
from tests.project import Project, diagnostics_of, report_of
from tests.session.processes import SLEEPER, assert_all_end, cancel, interrupt

COMPARED = """
from qdqlint.report import Conversion
from qdqlint.worker import capture
capture.listener().compared(Conversion("eager", None))
"""
"""Gives a script results without the cost of importing torch."""


class Launched(Project):
    def __init__(self, folder):
        super().__init__(folder, Workers())
        self.there = folder.resolve() / 'it\'s "$HOME"'
        self.there.mkdir()
        (folder / "link").symlink_to(self.there)
        self.settings = {
            "launcher": ["env", "-i"],
            "python": sys.executable,
            "path-map": {".": str(folder / "link")},
        }

    def write(self, name, text):
        path = super().write(name, text)
        shutil.copy(path, self.there / name)
        return path

    def session(self, script="quantize.py", **settings):
        return super().session(script, **self.settings | settings)


@pytest.fixture
def launched(tmp_path):
    project = Launched(tmp_path)
    yield project
    project.workers.close()


def test_the_script_gets_the_settings_and_not_our_environment(launched, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (launched.there / "json.py").write_text("raise SystemExit('this is not the standard library')")
    telling = (
        "print(os.getenv('SECRET'), os.environ['GAIN'], os.path.exists('json.py'), *os.listdir(sys.argv[1]))"
    )
    launched.write("quantize.py", f"import os, sys\n{telling}")
    (launched.there / "data").mkdir()
    (launched.there / "data" / "theirs").touch()
    launched.analyze(env={"GAIN": "a 'b' $c\n`d`"}, args=[str(launched.root / "data")])
    assert "None a 'b' $c\n`d` True theirs\n" in launched.output


def test_failures_and_overlays_are_in_local_terms(launched):
    helper = launched.write("helper.py", "x = 1\n")
    launched.write("quantize.py", COMPARED + "import helper")
    session = launched.analyze()
    session.record = dataclasses.replace(session.record, milestone=None)
    failure = TrialRunner(session).execute({str(helper): "\n1 / 0\n"}, RunCallbacks()).failure
    assert (failure.location.path, failure.location.line) == (str(helper), 2)
    assert f'File "{helper}", line 2' in failure.traceback

    launched.write("helper.py", "import os, resource\nresource.setrlimit(4, (0, 0))\nos.abort()\n")
    failure = report_of(launched.analyze()).failure
    assert (failure.message, failure.location) == (
        "The script was killed by SIGABRT.",
        Location(str(helper), 3),
    )


def test_a_file_with_no_twin_is_shown_in_a_copy(launched):
    (launched.there / "theirs.py").write_text("x = 1\nraise ValueError('over there')\n")
    launched.write("quantize.py", "import theirs")
    (diagnostic,) = diagnostics_of(launched.analyze())
    assert diagnostic.path.startswith(str(launched.cache.folder.resolve()))
    with open(diagnostic.path) as copy:
        assert copy.read().split("\n")[diagnostic.line - 1] == "raise ValueError('over there')"


def test_nothing_is_fresh_that_cannot_be_known_to_be(launched, monkeypatch):
    launched.write("quantize.py", COMPARED)
    session = launched.analyze()
    assert (session.staleness(), session.is_answered("end")) == (None, False)
    unknown = "files on the launcher's side may have changed"
    assert launched.session().staleness() == unknown
    assert launched.session(launcher=[]).staleness() == "the launcher or the ranks changed"
    later = time.time() + 60
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        assert session.staleness() == unknown

    (launched.there / "quantize.py").write_text(COMPARED + "x = 2\n")
    assert launched.analyze().staleness() == "quantize.py changed"
    assert "quantize.py differs from the file that ran" in launched.output


def test_a_launcher_starts_unasked_only_after_it_was_asked_for(launched):
    launched.write("quantize.py", COMPARED)
    assert launched.analyze().obstacle_to_rerun() is None
    started = launched.root / "started"
    session = launched.session(**{"launcher": ["touch", str(started)], "run-on-save": "always"})
    assert session.staleness()
    assert "not yet run at your request" in session.obstacle_to_rerun()
    assert not started.exists()


def test_cancelling_signals_no_pid_from_over_there(launched, monkeypatch):
    launched.write("quantize.py", SLEEPER)
    signalled, kill_group = [], host.kill_group
    monkeypatch.setattr(host, "kill_group", lambda pid: (signalled.append(pid), kill_group(pid)))
    pids = interrupt(launched.session(), cancel)
    launched.workers.close()
    assert_all_end(pids)
    assert not set(pids) & set(signalled)


def test_the_warm_worker_is_replaced_when_packages_change_over_there(launched, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    launched.write("quantize.py", "import library\nprint('version', library.VERSION)")
    for version in (1, 22):
        (site / "library.py").write_text(f"VERSION = {version}")
        (site / f"library-{version}.dist-info").mkdir()
        launched.analyze(python=str(tmp_path / "venv/bin/python"))
        assert f"version {version}\n" in launched.output


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"launcher": ["no-such-launcher"]}, "Cannot start `no-such-launcher`"),
        ({"launcher": ["sh", "-c", "echo no free node >&2; exit 3"]}, "status 3 before .* no free node"),
        ({"launcher": ["true"]}, "pass stdin and stdout on"),
        ({"python": "/no/such/python"}, "`python` setting .* /no/such/python"),
        ({"path-map": {".": "/no/such"}}, "no file /no/such/quantize.py"),
        ({"cwd": "/no/such"}, "no folder /no/such"),
    ],
)
def test_what_keeps_a_launcher_from_working_is_named(launched, settings, complaint):
    launched.write("quantize.py", "")
    (diagnostic,) = diagnostics_of(launched.analyze(**settings))
    assert diagnostic.code == "script-error"
    assert re.search(complaint, diagnostic.message)


def test_paths_are_mapped_by_whole_names_and_the_longest_prefix():
    path_map = {"/home/me/a": "/work/a b", "/home/me/a/data": "/data"}
    measuring = MeasureSettings(inputs="/home/me/a/data/in.py:f")
    request = Request("/home/me/a/q.py", "/home/me/ab", "/home", args=("--out=/home/me/a/x", "/x/home/me/a"))
    sent = paths.remote_request(dataclasses.replace(request, measuring=measuring), path_map)
    assert (sent.script, sent.cwd, sent.project) == ("/work/a b/q.py", "/home/me/ab", "/work/a b")
    assert (sent.args, sent.measuring.inputs) == (("--out=/work/a b/x", "/x/home/me/a"), "/data/in.py:f")

    def report(folder):
        failure = Failure("raised", f"no '{folder}/x' or /work/a bc", Location(f"{folder}/q.py", 1))
        return Report(f"{folder}/q.py", failure=failure, sources={f"{folder}/q.py": "'/work/a b/x'"})

    assert paths.to_local(path_map).data(report("/work/a b")) == report("/home/me/a")


def test_settings_are_read_for_the_launchers_side(tmp_path):
    def read(**table):
        return Settings().overridden({"path-map": {".": "/work"}, **table}, "here", tmp_path.resolve())

    settings = read(launcher=["ssh", "box", "torchrun", "--nproc-per-node=2"], python=".venv/bin/python")
    assert (launcher_of(settings).words, torchrun_of(settings)) == (("ssh", "box"), ("--nproc-per-node=2",))
    assert interpreter(settings) == "/work/.venv/bin/python"
    assert interpreter(read(launcher=["ssh", "box"], python="~/bin/python")) == "~/bin/python"
    assert interpreter(read(launcher=["ssh", "box"])) == "python3"
    assert launcher_of(read(launcher=["torchrun"])) is None
    for table in ({"launcher": "ssh box"}, {"torchrun": 2}, {"launcher": [""]}, {"path-map": {".": "work"}}):
        with pytest.raises(SettingsError, match=f"`{next(iter(table))}` must"):
            read(**table)
