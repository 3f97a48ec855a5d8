"""Results hold until something that the run depended on changes."""

import os
import shutil

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.worker.scripts import analyze

COMPARE = """
import copy, torch, qdqlint
model = torch.nn.Linear(4, 4)
qdqlint.compare(model, copy.deepcopy(model), torch.randn(2, 4))
"""


def rewrite_in_disguise(file):
    """Other bytes of the same size, with the same mtime, as `cp -p` or an archive may leave them."""
    before = file.stat()
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def analyzed(project, first, last=""):
    project.write("quantize.py", f"import glob, os, pathlib, shutil\n{first}{COMPARE}{last}")
    session = project.analyze()
    assert session.record, session.failed
    assert session.record.report.failure is None
    return session


def test_what_makes_results_stale(project, monkeypatch):
    helper = project.write("helper.py", "WIDTH = 8\n")
    project.write("unrelated.py", "x = 1\n")
    project.write(
        "save.py",
        """
        import torch, safetensors.torch
        torch.save({"x": torch.ones(2)}, "weights.pt")
        safetensors.torch.save_file({"x": torch.ones(2)}, "weights.safetensors")
        """,
    )
    project.analyze("save.py")
    analyze(
        project,
        """
        import os, helper
        from safetensors.torch import load_file

        torch.load("weights.pt"), load_file("weights.safetensors"), os.getenv("GAIN")
        quantize(mlp(), noise(4, helper.WIDTH))
        """,
    )
    assert project.session().is_answered("end")

    helper.write_text("# The model's.\n\nWIDTH = (8)\n")
    project.write("unrelated.py", "x = 2\n")
    assert project.session(**{"sqnr-threshold-db": 30}).staleness() is None

    helper.write_text("WIDTH = 9\n")
    assert project.session().staleness() == "helper.py changed"
    helper.write_text("WIDTH = 8\n")

    assert project.session(batches=2).staleness() == "the measuring settings changed"
    assert project.session(args=["--other"]).staleness() == "the script has not run"
    monkeypatch.setenv("GAIN", "2")
    assert project.session().staleness() == "$GAIN changed"
    monkeypatch.delenv("GAIN")

    for name in ("weights.safetensors", "weights.pt"):  # The first that was read is named.
        rewrite_in_disguise(project.root / name)
        assert project.session().staleness() == f"{name} changed"


def test_what_a_script_only_looks_at_counts_too(project):
    looks = {
        "a.ckpt": "pathlib.Path('a.ckpt').exists()",
        "b.ckpt": "os.path.isfile('b.ckpt')",
        "c.ckpt": "os.access('c.ckpt', os.R_OK)",
        "d.ckpt": "glob.glob('d.ckpt')",
        "../elsewhere": "os.path.exists('../elsewhere')",
        "images/e.png": "glob.glob('images/*.png')",
        "later/f.png": "list(pathlib.Path('later').rglob('*.png'))",
        "samples/999": "[os.path.exists(f'samples/{n}') for n in range(1000)]",
        "local.py": "try:\n    import local\nexcept ImportError:\n    pass",
    }
    for name in ("images/old.png", "samples/0", "sized", "../there", "config.py"):
        project.write(name, "1")
    reads = "os.path.getsize('sized'), os.path.exists(os.path.join(os.pardir, 'there'))"
    reads += ", exec(open('config.py').read())"
    session = analyzed(project, "\n".join([*looks.values(), reads]))
    assert len(session.record.metadata.files) < 300
    for name in looks:
        assert session.staleness() is None
        file = project.write(name, "")
        assert session.staleness(), name
        shutil.rmtree(file.parent) if name.startswith("later") else file.unlink()
    project.write("../there", "only its presence was asked for")
    assert session.staleness() is None
    for name in ("config.py", "sized"):
        project.write(name, "22")
        assert session.staleness() == f"{name} changed"


def test_what_a_script_looks_for_and_then_saves_is_fresh_until_another_replaces_it(project):
    project.write("target", "")
    (project.root / "link").symlink_to("target")
    saves = """
assert not os.path.exists('out/model.pt')
os.makedirs('out', exist_ok=True)
torch.save(1, 'out/model.pt')
shutil.copy2('link', 'out/link', follow_symlinks=False)
"""
    session = analyzed(project, "", saves)
    assert session.staleness() is None
    project.write("out/model.pt", "another job's")
    assert session.staleness() == "model.pt changed"


@pytest.mark.parametrize(
    "read",
    [
        "open('data').read()",
        "if not (pid := os.fork()):\n    open('data').read(), os._exit(0)\nos.waitpid(pid, 0)",
    ],
    ids=["by the script", "by a forked loader"],
)
def test_data_that_changes_during_the_run_and_changes_back(project, read):
    data = project.write("data", "1234")

    def change(text):
        if "has read" in text:
            for _ in range(2):
                rewrite_in_disguise(data)
            (project.root.parent / "go").mkdir()

    wait = "print('has read', flush=True)\nwhile 'go' not in os.popen('ls ..').read():\n    pass"
    project.write("quantize.py", f"import os\n{read}\n{wait}{COMPARE}")
    project.session().analyze(RunCallbacks(output=change))
    assert project.session().staleness() == "data changed"


def test_source_that_changes_during_the_run_is_held_against_the_text_that_ran(project):
    helper = project.write("helper.py", "WIDTH = 8\n")
    before, after = (f"os.system('echo WIDTH = {width} > helper.py')\n" for width in (9, 8))
    session = analyzed(project, f"{before}import helper\n{after}")
    assert helper.read_text() == "WIDTH = 8\n"
    assert session.staleness() == "helper.py changed"


def test_a_trial_of_code_that_was_then_changed_back_is_not_kept(project):
    helper = project.write("helper.py", "WIDTH = 8\n")
    session = analyzed(project, "import helper")
    helper.write_text("WIDTH = 9\n")
    assert (
        TrialRunner(session).execute({}, RunCallbacks()).failure.message
        == "helper.py changed while the fix was measured."
    )
    helper.write_text("WIDTH = 8\n")
    assert session.staleness() is None
    assert TrialRunner(session).stored({}) is None
