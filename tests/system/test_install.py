"""The package as a user installs it: in a new environment, far from the checkout.

Each environment borrows torch and torchao from the oldest or the newest, and resolves the rest itself.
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
from tests.system.environments import KEEPS_BYTECODE, NEWEST, OLDEST, ROOT
from tests.system.flow_scripts import EAGER, MODEL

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
    for name, value in {**KEEPS_BYTECODE, "QDQLINT_CACHE_DIR": str(project.cache.folder)}.items():
        monkeypatch.setenv(name, value)
    return project


def new_environment(base, folder):
    subprocess.run([base.python, "-m", "venv", "--without-pip", folder], check=True)
    return folder


def borrow_torch(base, folder):
    (base.packages_of(folder) / "borrowed.pth").write_text(f"{base.packages}\n")


def pip(folder, *arguments):
    command = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", *arguments]
    return subprocess.check_output(command, text=True)


def installed(base, folder, *requirements):
    """Returns the folder of the new environment's programs."""
    borrow_torch(base, new_environment(base, folder))
    pip(folder, "install", "--no-compile", *requirements)
    python = folder / "bin" / "python"
    for name in ("msgpack", "pygls", "qdqlint", "rich"):
        found = subprocess.check_output([python, "-c", f"import {name}; print({name}.__file__)"], text=True)
        assert found.startswith(str(folder))
    return folder / "bin"


def run(programs, *arguments):
    return subprocess.run([programs / "qdqlint", *arguments], capture_output=True, text=True)


def assert_checks_and_reports(programs, project):
    checked = run(programs, "check", "quantize.py", "--format", "json")
    assert checked.returncode == 1, checked.stdout + checked.stderr
    result = json.loads(checked.stdout)
    assert result["runs"][0]["output"]["sqnr_db"] == pytest.approx(printed_sqnr(checked.stderr), abs=0.1)
    assert ["middle"] in [each["layers"] for each in result["diagnostics"] if each["code"] == "low-sqnr"]
    assert "self.middle = nn.Linear(64, 64)" in run(programs, "check", "quantize.py").stdout

    reported = run(programs, "report", "quantize.py", "-o", "report.html")
    assert reported.returncode == 0, reported.stderr
    page = (project.root / "report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("Chart.js v", '"middle"', "<style>"))


def assert_fixes(programs):
    def plain_sqnr():
        return printed_sqnr(subprocess.check_output([programs / "python", "quantize.py"], text=True))

    assert plain_sqnr() < 20
    fixed = run(programs, "fix", "quantize.py", "--target-sqnr", "20")
    assert fixed.returncode == 0, fixed.stdout + fixed.stderr
    assert plain_sqnr() >= 20


async def assert_serves(programs, user, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(programs / "python"))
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


@pytest.mark.parametrize("base", [OLDEST, NEWEST], ids=lambda base: base.name)
async def test_the_wheel_checks_serves_and_fixes(base, dist, user, tmp_path, monkeypatch):
    programs = installed(base, tmp_path / "venv", dist[1], "-c", base.pins)
    assert_checks_and_reports(programs, user)
    await assert_serves(programs, user, monkeypatch)
    assert_fixes(programs)


def test_the_repository_with_the_newest_dependencies_for_the_oldest_python(user, tmp_path):
    assert_checks_and_reports(installed(OLDEST, tmp_path / "venv", f"git+{ROOT.as_uri()}"), user)


@pytest.mark.parametrize(
    "before", [{"torch": "2.1.2", "torchao": "0.5.0"}, {"torch": "9.0.0.dev1+cpu"}], ids=["old", "no torchao"]
)
def test_pip_leaves_the_libraries_as_it_finds_them(before, dist, tmp_path):
    """pip knows an installed package by its metadata alone, which spares us gigabytes."""
    folder = new_environment(OLDEST, tmp_path / "venv")
    for name, version in before.items():
        record = OLDEST.packages_of(folder) / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (record / "RECORD").write_text(f"{record.name}/METADATA,,\n{record.name}/RECORD,,\n")

    pip(folder, "install", "--no-compile", "--upgrade", dist[1])
    after = {each["name"]: each["version"] for each in json.loads(pip(folder, "list", "--format=json"))}
    assert "qdqlint" in after
    assert {name: version for name, version in after.items() if "torch" in name} == before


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
