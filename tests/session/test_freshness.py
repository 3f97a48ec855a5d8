"""However a script takes its input, a change of it gives the new figure. Nothing else does."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy
import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.freshness import conditions, snapshot
from qdqlint.session.workers import RunCallbacks

SCRIPT = """\
import copy, ctypes, os, sqlite3, subprocess, numpy, torch, qdqlint

def in_c(path):
    libc, number = ctypes.CDLL(None), ctypes.c_float()
    libc.read(libc.open(path.encode(), 0), ctypes.byref(number), 4)
    return number.value

{}
model = torch.nn.Linear(4, 4, bias=False)
other = copy.deepcopy(model)
other.weight.data *= 1 + float(error)
qdqlint.compare(model, other, torch.randn(2, 4))
"""
"""Its SQNR is 40 dB for an error of 0.01, and 20 dB for 0.1."""
OUTSIDE = "os.path.join(os.pardir, 'input')"
"""Where neither the project's snapshot nor a literal path can help."""


def binary(path, error):
    numpy.float32([error]).tofile(path)


def database(path, error):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"drop table if exists t; create table t as select {error}")


def link(path, error):
    """To files that are both there from the start, and never change."""
    for each in (0.01, 0.1):
        if not (target := path.with_name(f"{each}.py")).exists():
            target.write_text(f"error = {each}")
    path.unlink(missing_ok=True)
    path.symlink_to(f"{error}.py")


FILES = {
    "np.memmap": (f"error = numpy.memmap({OUTSIDE}, 'float32')[0]", "../input", binary),
    "torch.from_file": (f"error = torch.from_file({OUTSIDE}, size=1)", "../input", binary),
    "a sqlite URI": (
        f'uri = f"file:{{{OUTSIDE}}}?mode=ro"\n'
        "(error,) = sqlite3.connect(uri, uri=True).execute('select * from t').fetchone()",
        "../input",
        database,
    ),
    "a resolved link": (f"exec(open(os.path.realpath({OUTSIDE})).read())", "../input", link),
    "a link to a module": ("from current import error", "current.py", link),
    "native code": ("error = in_c('data/deep/input')", "data/deep/input", binary),
    "native code, outside": ("error = in_c('../input')", "../input", binary),
    "a program": (
        "error = numpy.frombuffer(subprocess.check_output('cat in*', shell=True), 'f')[0]",
        "input",
        binary,
    ),
}
VARIABLES = {
    "expandvars": ("error = os.path.expandvars('$ERROR').replace('$ERROR', '0.01')", "ERROR"),
    "oc.env": (
        "from omegaconf import OmegaConf\nerror = OmegaConf.create({'a': '${oc.env:ERROR,0.01}'}).a",
        "ERROR",
    ),
    "copy": ("error = os.environ.copy().get('ERROR', 0.01)", "ERROR"),
    "|=": ("given = {'ERROR': 0.01}\ngiven |= os.environ\nerror = given['ERROR']", "ERROR"),
    "a terminal's": ("error = os.getenv('TERM_' + 'error'.upper(), 0.01)", "TERM_ERROR"),
    "a terminal's, from a copy": ("error = dict(os.environ).get('TERM_ERROR', 0.01)", "TERM_ERROR"),
}


def checked(project, **settings):
    """As `check` does it. Gives the figure, and whether it came from the cache."""
    session = project.session(**settings)
    if not (cached := session.is_answered("end")):
        session.analyze(RunCallbacks())
    assert not session.failed, session.failed.failure
    return round(session.record.report.conversions[0].output.sqnr_db), cached


@pytest.mark.parametrize("kind", FILES)
def test_a_changed_file_gives_the_new_figure(project, kind):
    reading, name, store = FILES[kind]
    project.write("quantize.py", SCRIPT.format(reading))
    (path := project.root / name).parent.mkdir(parents=True, exist_ok=True)
    store(path, 0.01)
    assert [checked(project), checked(project)] == [(40, False), (40, True)]
    store(path, 0.1)
    assert checked(project) == (20, False)


@pytest.mark.parametrize("kind", VARIABLES)
def test_a_new_variable_makes_results_stale(project, monkeypatch, kind):
    reading, name = VARIABLES[kind]
    project.write("quantize.py", SCRIPT.format(reading))
    checked(project)
    monkeypatch.setenv("TMUX_PANE", "%7")
    assert checked(project) == (40, True)
    monkeypatch.setenv(name, "0.1")
    assert project.session().staleness() == f"${name} changed"


def test_new_variables_give_the_new_figures(project, monkeypatch):
    """In one run, since another environment takes another worker."""
    comparison = SCRIPT.partition("{}")[2]
    project.write("quantize.py", SCRIPT.format(comparison.join(each for each, _ in VARIABLES.values())))
    checked(project)
    for name in ("ERROR", "TERM_ERROR"):
        monkeypatch.setenv(name, "0.1")
    assert checked(project) == (20, False)
    runs = project.session().record.report.conversions
    assert [round(run.output.sqnr_db) for run in runs] == [20] * len(VARIABLES)
    assert b"0.1" not in repr(project.session().record.fingerprint.variables).encode()


def test_what_cannot_matter_leaves_results_fresh(project, monkeypatch):
    writes = (
        "shutil.rmtree('out', True)\nos.mkdir('out')\ntorch.save(1, 'out/a.pt')\nos.system('date > made')"
    )
    project.write("quantize.py", SCRIPT.format(f"import shutil\n{writes}\nerror = 0.01"))
    checked(project)
    for name in ("README.md", "train.log", "other.py", ".git/HEAD", "env/pyvenv.cfg", "env/data", "out/b.pt"):
        project.write(name, "new")
    for name in ("VSCODE_PID", "TERM", "SSH_TTY", "OLDPWD"):
        monkeypatch.setenv(name, "other")
    assert checked(project) == (40, True)

    project.write("plots/loss.png", "new")
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert project.session().staleness() == "$SLURM_JOB_ID changed"
    assert project.session(**{"ignore-changes": ["$SLURM_*"]}).staleness() == "loss.png changed"
    assert project.session(**{"ignore-changes": ["$SLURM_*", "plots/"]}).staleness() is None


def test_our_own_output_leaves_results_fresh(project, monkeypatch):
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.root / "cache"))
    project.write("quantize.py", SCRIPT.format("error = 0.01"))

    def check(rest):
        command = f"{sys.executable} -m qdqlint check quantize.py {rest}"
        return subprocess.run(command, shell=True, cwd=project.root, capture_output=True, text=True).stdout

    for rest in ("--format json > baseline.json", "> findings.txt", "--format sarif | tee results.json"):
        check(rest)
    assert json.loads(check("--format json --baseline baseline.json"))["cached"]


def test_data_that_changes_during_a_search_voids_its_trials(project):
    project.write("quantize.py", SCRIPT.format("error = in_c('input')"))
    binary(project.root / "input", 0.01)
    session = project.analyze()
    binary(project.root / "input", 0.1)
    assert (
        TrialRunner(session).execute({}, RunCallbacks()).failure.message
        == "input changed while the fix was measured."
    )
    assert TrialRunner(session).stored({}) is None


def test_data_that_changes_unseen_during_a_run_is_stale_and_an_unseen_output_is_not(project):
    project.write("quantize.py", SCRIPT.format("error = in_c('input')\nos.system('cp ../next inpu?')"))
    binary(project.root / "input", 0.01)
    binary(project.root / "../next", 0.1)
    assert [checked(project) for _ in range(3)] == [(40, False), (20, False), (20, True)]


def test_other_code_of_our_own_makes_results_stale(project, monkeypatch):
    project.write("quantize.py", SCRIPT.format("error = 0.01"))
    checked(project)
    monkeypatch.setattr(conditions, "own_code_stamp", lambda: "another release")
    assert project.session().staleness() == "qdqlint changed"


def test_a_project_that_is_too_large_is_bounded_and_says_so(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_ENTRIES", 20)
    project.write("quantize.py", SCRIPT.format("error = 0.01"))
    for number in range(30):
        project.write(f"images/{number}.png", "1")
    assert "ignore-changes" in project.run().notes[-1]
    project.write("README.md", "new")
    assert project.session().staleness() is None
    os.remove(project.root / "images/7.png")
    assert project.session().staleness() == "images changed"
    assert not any("ignore-changes" in note for note in project.run(**{"ignore-changes": ["images"]}).notes)
