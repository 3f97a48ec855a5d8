"""The commands and the server on Windows' own Python, under Wine."""

import json
import re
import shutil
from urllib.parse import quote

import pytest
from lsprotocol import types
from pytest_lsp import client_capabilities

from tests.editor import Editor, _edited
from tests.project import Project, printed_sqnr
from tests.system.flow_scripts import EAGER, MODEL, PT2E
from tests.system.wine import Wine, windows_path

pytestmark = pytest.mark.system

WRITES_FILES = """
import os
import shutil

import torch
from model import evaluate, load
from torch import nn
from torch.ao.quantization import quantize_dynamic

shutil.rmtree("out", ignore_errors=True)
os.makedirs("out")
with open("../results.csv", "w") as results, open("history.log", "a") as history:
    model, batches = load()
    quantized = quantize_dynamic(model, {nn.Linear}, dtype=torch.qint8)
    torch.save(quantized.state_dict(), "out/model_int8.pt")
    torch.jit.trace(quantized, batches[0]).save("traced_int8.pt")
    print("quantized", file=history, flush=True)
    for batch in batches:
        print(float(quantized(batch).sum()), file=results)
    evaluate(quantized, batches)
"""


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    started = Wine(folder)
    yield started
    started.close()
    shutil.rmtree(folder)  # It takes 700 MB.


class WindowsProject(Project):
    def __init__(self, folder, wine):
        (folder / "home").mkdir()
        super().__init__(folder / "home", workers=None)
        self.wine = wine
        self.env = {"QDQLINT_CACHE_DIR": windows_path(folder / "cache")}
        self.write("model.py", MODEL)

    def python(self, *arguments):
        return self.wine.run(*arguments, cwd=self.root, env=self.env)

    def qdqlint(self, *arguments):
        return self.python("-m", "qdqlint", *arguments)

    def check(self):
        """The JSON report, and what the script printed."""
        done = self.qdqlint("check", "quantize.py", "--format", "json")
        assert done.stdout, done.stderr.decode()
        return json.loads(done.stdout), done.stderr.decode()

    def files(self):
        return {path: path.read_bytes() for path in self.root.parent.rglob("*") if path.is_file()}


class WindowsEditor(Editor):
    async def start(self, project):
        command = [*project.wine.python, "-m", "qdqlint", "serve"]
        await self.client.start_io(*command, env={**project.wine.env, **project.env})
        capabilities = client_capabilities("visual-studio-code")
        await self.client.initialize_session(types.InitializeParams(capabilities, root_uri=self.uri("")))
        return self

    def uri(self, name):
        """As VS Code spells it."""
        return f"file:///z%3A{quote(str(self.root / name))}"


@pytest.fixture
def project(tmp_path, wine):
    return WindowsProject(tmp_path, wine)


@pytest.fixture
async def editor(project):
    started = await WindowsEditor(project.root).start(project)
    yield started
    await started.stop()


def sqnr_in(report):
    assert report["runs"], report["diagnostics"]
    (run,) = report["runs"]
    return run["output"]["sqnr_db"]


def test_check_measures_what_the_script_does(project):
    project.write("quantize.py", "import sys\nassert sys.platform == 'win32'\n" + PT2E)
    report, output = project.check()
    assert sqnr_in(report) == pytest.approx(printed_sqnr(output), abs=0.1)


def test_fix_changes_only_the_source_of_a_script_that_writes_files(project):
    script = project.write("quantize.py", WRITES_FILES)
    for name in ("out/earlier.pt", "../results.csv", "history.log", "traced_int8.pt"):
        project.write(name, "the user's")
    before = project.files()

    done = project.qdqlint("fix", "quantize.py", "--target-sqnr", "25")
    assert done.returncode == 0, done.stderr.decode()
    after = project.files()
    assert {path for path in before | after if before.get(path) != after.get(path)} == {script}

    promise = re.search(r"output ([\d.]+) → ([\d.]+) dB", done.stdout.decode())
    assert float(promise[1]) < 25 <= float(promise[2])
    assert printed_sqnr(project.python("quantize.py").stdout.decode()) >= 25


def test_a_file_that_was_looked_for_makes_the_result_stale_when_it_appears(project, tmp_path):
    marker = tmp_path / "per-channel"
    choice = f"default_per_channel_qconfig if os.path.exists({windows_path(marker)!r}) else default_qconfig"
    imports = "import os\nfrom torch.ao.quantization import default_per_channel_qconfig"
    project.write("quantize.py", imports + EAGER.replace("= default_qconfig", f"= {choice}"))
    first, _ = project.check()
    cached, output = project.check()
    assert "output SQNR" not in output
    assert sqnr_in(cached) == sqnr_in(first)

    marker.touch()
    report, output = project.check()
    assert sqnr_in(report) == pytest.approx(printed_sqnr(output), abs=0.1)
    assert sqnr_in(report) > sqnr_in(first) + 3


async def test_the_server_analyzes_offers_a_measured_fix_and_runs_on_save(project, editor):
    project.write("quantize.py", EAGER)
    editor.open("quantize.py")
    editor.open("model.py")
    await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
    (diagnostic, *_) = await editor.until(lambda: editor.diagnostics("model.py", "low-sqnr"))
    assert "self.middle = " in editor.texts["model.py"].split("\n")[diagnostic.range.start.line]
    await editor.until(lambda: editor.progress("end"))

    action, *_ = await editor.actions("model.py", diagnostic.range)
    assert re.search(r"output [\d.]+ → [\d.]+ dB", action.title)
    ((uri, edits),) = changes_of(action.edit).items()
    assert uri == editor.uri("quantize.py")
    editor.type("quantize.py", _edited(editor.texts["quantize.py"], edits))
    editor.save("quantize.py")
    await editor.until(lambda: not editor.diagnostics("model.py", "low-sqnr"))


def changes_of(edit):
    return edit.changes or {each.text_document.uri: each.edits for each in edit.document_changes}


def test_piped_output_is_utf_8(project):
    assert project.python("-c", "import sys; print(sys.stdout.encoding)").stdout.strip() == b"cp1252"
    project.write("quantize.py", "print('größer → kleiner')\nraise ValueError('模型 → int8')\n")
    done = project.qdqlint("check", "quantize.py")
    assert "ValueError: 模型 → int8" in done.stdout.decode()
    assert "größer → kleiner" in done.stderr.decode()


@pytest.mark.parametrize(
    ("crash", "words"),
    [("faulthandler._read_null()", "exception 0xC0000005"), ("os.abort()", "SIGABRT")],
)
def test_a_crash_has_its_line(project, crash, words):
    project.write("native.py", f"import faulthandler, os\n\ndef load():\n    {crash}\n")
    project.write("quantize.py", "import native\nnative.load()\n")
    (error,) = project.check()[0]["diagnostics"]
    assert (error["code"], error["line"]) == ("script-error", 4)
    assert error["path"].endswith("native.py")
    assert words in error["message"]


async def test_a_cancel_ends_the_run(project, editor):
    project.write("endless.py", "import os, time\nprint('pid', os.getpid())\ntime.sleep(600)\n")
    await editor.command("qdqlint.analyze", editor.uri("endless.py"))
    (pid,) = await editor.until(lambda: re.findall(r"pid (\d+)", str(editor.client.log_messages)))
    assert is_running(project, pid)
    ((token, _),) = editor.progress("begin")
    editor.client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(token))
    await editor.until(lambda: editor.progress("end"))
    assert not is_running(project, pid)


def is_running(project, pid):
    wait = f"_winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, {pid}), 0)"
    return (
        project.python("-c", f"import _winapi; print({wait} == _winapi.WAIT_TIMEOUT)").stdout.strip()
        == b"True"
    )
