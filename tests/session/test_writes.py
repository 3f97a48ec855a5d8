"""A run that we start never overwrites what the script saves after its milestone."""

import textwrap

import pytest

from qdqlint.session.workers import Observer

PRELUDE = """\
import atexit, copy, multiprocessing, os, pathlib, subprocess, threading, torch, qdqlint

def quantize():
    model = torch.nn.Linear(4, 4)
    qdqlint.compare(model, copy.deepcopy(model), torch.randn(2, 4))

def save(path=OUT):
    pathlib.Path(path).write_text(LABEL)

def in_parallel(kind):
    (helper := kind(target=save)).start()
    helper.join()

"""
SAVED_AFTERWARDS = {
    "finally": "try:\n    quantize()\nfinally:\n    save()",
    "atexit": "atexit.register(save)\nquantize()",
    "a thread": "quantize()\nin_parallel(threading.Thread)",
    "a forked child": "quantize()\nin_parallel(multiprocessing.get_context('fork').Process)",
    "a program": "quantize()\nos.system(f'printf {LABEL} > {OUT}')",
    "by renaming": "quantize()\nsave(f'{OUT}.{LABEL}')\nos.replace(f'{OUT}.{LABEL}', OUT)",
}


def analyzed(project, body, out="out.txt"):
    project.write("quantize.py", f"LABEL, OUT = 'asked', '{out}'\n{PRELUDE}{textwrap.dedent(body)}\n")
    session = project.analyze()
    assert session.record, session.failed
    return session


@pytest.mark.parametrize(
    ("way", "is_outside"),
    [*((way, True) for way in SAVED_AFTERWARDS), ("finally", False), ("atexit", False)],
)
def test_a_trial_leaves_what_the_script_saved(project, way, is_outside):
    """Inside the project it has written before, so that writing there is not forbidden as such."""
    out = (project.root.parent if is_outside else project.root) / "out.txt"
    session = analyzed(project, "save('log.txt')\n" * (not is_outside) + SAVED_AFTERWARDS[way], out)
    script = project.root / "quantize.py"
    edited = script.read_text().replace("'asked'", "'trial'")
    # A fix may make the conversion fail, or leave it out, so that the milestone never comes.
    for instead in ("1 / 0, (", "("):
        session.trial({str(script): edited.replace("qdqlint.compare(", instead)}, Observer())
        assert out.read_text() == "asked", instead


def test_a_file_that_is_saved_before_and_after_stops_a_trial(project):
    session = analyzed(project, "save()\nquantize()\nsave()")
    assert session.trial({}, Observer()).failure.message == "The trial stopped where it would write out.txt."


def test_a_trial_may_do_what_the_script_did_before_its_milestone(project):
    log = "open('log', 'a').close()"
    session = analyzed(project, f"save()\nos.system('true')\n{log}\nquantize()\n{log}")
    assert session.trial({}, Observer()).runs


@pytest.mark.parametrize(
    ("first", "obstacle"),
    [
        ("subprocess.run(['touch', 'new'])", "it starts `touch`"),
        ("subprocess.check_output('touch new', shell=True)", "it starts `touch`"),
        ("in_parallel(multiprocessing.get_context('fork').Process)", "it writes out.txt"),
    ],
)
def test_a_script_that_may_write_first_is_not_run_unasked(project, first, obstacle):
    session = analyzed(project, f"{first}\nquantize()")
    assert obstacle in session.obstacle_to_rerun()


def test_programs_that_libraries_start_or_that_come_later_are_no_obstacle(project):
    body = "import ctypes.util\nctypes.util.find_library('m')\nquantize()\nos.system('true')"
    assert analyzed(project, body).obstacle_to_rerun() is None


def test_a_save_stops_before_a_program_that_is_new(project):
    session = analyzed(project, "quantize()")
    script = project.root / "quantize.py"
    script.write_text(script.read_text().replace("\nquantize()", "\nos.system('touch new')\nquantize()"))
    session.refresh(Observer())
    assert session.interruption == "the run stopped where it would write through `touch`"
    assert not (project.root / "new").exists()
