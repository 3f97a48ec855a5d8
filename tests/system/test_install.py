"""The package as a user installs it: in a new Python 3.10 environment, far from the checkout.

Each environment borrows torch and torchao from the oldest one, and resolves our other dependencies itself.
"""

import email
import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.editor import Editor
from tests.project import printed_sqnr
from tests.system import oldest
from tests.system.flow_scripts import EAGER, MODEL
from tests.system.oldest import ROOT

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*-py3-none-any.whl")
    return sdist, wheel


@pytest.fixture
def user(project, monkeypatch):
    """In the folder of a project that has a script and settings."""
    project.write("model.py", MODEL)
    project.write("quantize.py", EAGER)
    project.write("pyproject.toml", "[tool.qdqlint]\nbatches = 3\n")
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name, value in {**oldest.KEEPS_BYTECODE, "QDQLINT_CACHE_DIR": str(project.cache.folder)}.items():
        monkeypatch.setenv(name, value)
    return project


def installed(folder, *requirements):
    """Returns the folder of the new environment's programs."""
    subprocess.run([oldest.python(), "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin" / "python"
    (folder / "lib/python3.10/site-packages/borrowed.pth").write_text(f"{oldest.PACKAGES}\n")
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-compile", *requirements], check=True)
    for name in ("msgpack", "pygls", "qdqlint", "rich"):
        found = subprocess.check_output([python, "-c", f"import {name}; print({name}.__file__)"], text=True)
        assert found.startswith(str(folder))
    return folder / "bin"


def assert_checks_and_reports(programs, project):
    def qdqlint(*arguments):
        return subprocess.run([programs / "qdqlint", *arguments], capture_output=True, text=True)

    checked = qdqlint("check", "quantize.py", "--format", "json")
    assert checked.returncode == 1, checked.stdout + checked.stderr
    result = json.loads(checked.stdout)
    assert result["runs"][0]["output"]["sqnr_db"] == pytest.approx(printed_sqnr(checked.stderr), abs=0.1)
    assert ["middle"] in [each["layers"] for each in result["diagnostics"] if each["code"] == "low-sqnr"]
    assert "self.middle = nn.Linear(64, 64)" in qdqlint("check", "quantize.py").stdout

    reported = qdqlint("report", "quantize.py", "-o", "report.html")
    assert reported.returncode == 0, reported.stderr
    page = (project.root / "report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("Chart.js v", '"middle"', "<style>"))


async def test_the_wheel_with_the_oldest_dependencies(dist, user, tmp_path, monkeypatch):
    programs = installed(tmp_path / "venv", dist[1], "-c", oldest.CONSTRAINTS)
    assert_checks_and_reports(programs, user)

    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    editor = await Editor(user.root).start(user.cache.folder)
    try:
        editor.open("quantize.py")
        editor.open("model.py")
        await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
        await editor.until(lambda: editor.diagnostics("model.py", "low-sqnr"))
        line = editor.texts["model.py"].split("\n").index("        self.middle = nn.Linear(64, 64)")
        assert "propagated" in await editor.hover("model.py", line)
    finally:
        await editor.stop()


def test_the_repository_with_the_newest_dependencies(user, tmp_path):
    assert_checks_and_reports(installed(tmp_path / "venv", f"git+{ROOT.as_uri()}"), user)


def test_the_archives_hold_the_package_and_its_licences_and_no_more(dist):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "lsp_server", "docs"]
    listed = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    sources = {name for name in listed if os.path.isfile(ROOT / name)}
    with tarfile.open(dist[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == sources | {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}

    with zipfile.ZipFile(dist[1]) as wheel:
        files = {re.sub(r"^[^/]+\.dist-info/", "", name): wheel.read(name) for name in wheel.namelist()}
    package = {f"lsp_server/{name}" for name in files if name.startswith("qdqlint/")}
    assert package == {name for name in sources if name.startswith("lsp_server/")}
    licences = email.message_from_bytes(files["METADATA"]).get_all("License-File")
    assert [os.path.basename(name) for name in licences] == ["LICENSE", "THIRD-PARTY-NOTICES.txt"]
    assert all(files[f"licenses/{name}"] == (ROOT / name).read_bytes() for name in licences)
