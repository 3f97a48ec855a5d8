"""`fix` on a script that cleans, saves and logs, in its folder and above it."""

import shutil
import subprocess
import sys

import pytest

from tests.project import CASES, printed_sqnr
from tests.protection.systems import files_in, python_with

pytestmark = pytest.mark.torch


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(tmp_path / "cache"))
    folder = shutil.copytree(CASES / "writes_files", tmp_path / "home" / "project")
    for name in ("../results.csv", "history.log", "out/model_int8.pt", "traced_int8.pt", "probe.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("a week's work")
    return folder


def run(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def fix(folder, *flags):
    return run(folder, "-m", "qdqlint", "fix", "quantize.py", "--target-sqnr", "30", *flags)


@pytest.mark.parametrize("help_", ["landlock", pytest.param("no help", marks=pytest.mark.system)])
def test_only_the_source_changes(folder, tmp_path, help_):
    before = files_in(folder.parent)
    done = fix(folder, "--python", python_with(help_, tmp_path))
    assert done.returncode == 0, done.stderr
    assert "the rest of the script was not run" in done.stdout
    after = files_in(folder.parent)
    assert {name for name, _ in before.items() ^ after.items()} == {"project/quantize.py"}
    assert printed_sqnr(run(folder, "quantize.py").stdout) >= 30


@pytest.mark.system
def test_verify_to_end_finds_what_the_edit_breaks_later(folder):
    script = folder / "quantize.py"
    script.write_text(script.read_text() + "assert quantized.b.weight().q_scale()\n")
    before = files_in(folder.parent)
    assert fix(folder, "--diff").returncode == 0
    done = fix(folder, "--verify-to-end")
    assert done.returncode == 2
    assert (
        f"quantize.py:{len(script.read_text().splitlines())}: The edited script does not run" in done.stderr
    )
    assert files_in(folder.parent) == before
