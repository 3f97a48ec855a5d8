"""Whatever a script does, it is one `script-error` on the best line, or no trouble."""

import json
import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.project import diagnostics_of, report_of
from tests.scripts.worst import CASES, RESULTS, Case
from tests.session.processes import assert_all_end, pids_in
from tests.worker.scripts import text_at

pytestmark = pytest.mark.no_torch

GIGABYTE = "for _ in range(1024):\n    os.write(1, (b'x' * 1023 + {!r}) * 1024)\n"


def write(project, case, name="quantize.py"):
    (project.root / name).parent.mkdir(exist_ok=True)
    (project.root / name).write_text(case.text)
    table = "".join(f"{key} = {value}\n" for key, value in case.settings.items())
    (project.root / name).with_name("pyproject.toml").write_text(f"[tool.qdqlint]\n{table}")


def assert_as_expected(case, found):
    """`found` has the code, line and message of each diagnostic."""
    assert [each[:2] for each in found] == ([("script-error", case.line)] if case.words else []), found
    for _, _, message in found:
        assert case.words in message
        assert "no fault of" not in message
        assert len(message) < 2000


@pytest.mark.parametrize(
    "light_workers", ["warm", pytest.param("cold", marks=pytest.mark.system)], indirect=True
)
@pytest.mark.parametrize("name", CASES)
def test_in_a_session(light, name):
    write(light, case := CASES[name])
    session = light.analyze(**case.settings)
    assert_as_expected(case, [(each.code, each.line, each.message) for each in diagnostics_of(session)])
    assert [each.flow for each in report_of(session).conversions] == ["eager"] * case.text.count(RESULTS)
    if "report(" in case.body:
        assert_all_end(pids_in(light.output))


@pytest.mark.parametrize("light_workers", ["cold"], indirect=True)
@pytest.mark.parametrize("name", ["segfault", "endless loop", "os._exit", "closes every descriptor"])
def test_on_a_system_that_has_no_supervisor(light, tmp_path, name):
    (site := tmp_path / "site-packages").mkdir()
    (site / "sitecustomize.py").write_text(
        "import sys, sysconfig\nsysconfig.get_paths()\nsys.platform = 'other'"
    )
    write(light, case := CASES[name])
    script = light.root / "quantize.py"
    script.write_text(script.read_text().replace("\n", f"; assert os.getppid() == {os.getpid()}\n", 1))
    found = diagnostics_of(light.analyze(env={"PYTHONPATH": str(site)}, **case.settings))
    assert_as_expected(case, [(each.code, each.line, each.message) for each in found])


@pytest.mark.system
@pytest.mark.parametrize("name", CASES)
def test_on_the_command_line(project, start_cli, name):
    write(project, case := CASES[name])
    process = start_cli("check", "quantize.py", "--format", "json")
    found = json.loads(process.communicate()[0])["diagnostics"]
    assert_as_expected(case, [(each["code"], each["line"], each["message"]) for each in found])
    assert process.returncode == (2 if case.words else 0)


async def analyzed(editor, name):
    before = len(editor.progress("end"))
    await editor.command("qdqlint.analyze", editor.uri(name))
    await editor.until(lambda: len(editor.progress("end")) > before)
    return [lens.command.title for lens in await editor.lenses(name) or ()]


@pytest.mark.system
async def test_in_an_editor_which_keeps_the_last_good_results(project, editor):
    good = RESULTS.replace(
        'Conversion("eager", None)',
        'Conversion("eager", Location(__file__, 2), output=Output(Error(31.5, 1, 1, 1)))',
    ).replace("import Conversion", "import Error, Location, Output, Conversion")
    for index, (name, case) in enumerate(CASES.items()):
        script = f"{index}/quantize.py"
        write(project, Case(good, "results", case.settings), script)
        editor.open(script)
        assert "31.5 dB" in str(await analyzed(editor, script)), name
        editor.type(script, case.text)
        write(project, case, script)
        lenses = await analyzed(editor, script)
        await editor.until(
            lambda script=script, case=case: bool(editor.diagnostics(script)) == bool(case.words)
        )
        found = [(each.code, each.range.start.line + 1, each.message) for each in editor.diagnostics(script)]
        assert_as_expected(case, found)
        if case.words:
            assert "31.5 dB" in str(lenses), name


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@pytest.mark.parametrize("end", [b"\n", pytest.param(b"\r", marks=pytest.mark.system)])
async def test_a_gigabyte_of_output_neither_grows_the_server_nor_floods_the_editor(project, editor, end):
    write(project, Case(""))
    editor.open("quantize.py")
    await analyzed(editor, "quantize.py")
    before_mb = peak_mb(editor.server.pid)
    write(project, Case(GIGABYTE.format(end) + "print('the last words')\ntime.sleep(0.1)"))
    await analyzed(editor, "quantize.py")
    log = "".join(each.message for each in editor.client.log_messages)
    assert peak_mb(editor.server.pid) - before_mb < 20
    assert len(log) < 1_000_000
    assert "characters left out" in log
    assert "the last words" in log
    assert not editor.diagnostics("quantize.py")


@pytest.mark.system
def test_the_command_line_passes_a_gigabyte_on(project, start_cli):
    write(project, Case(GIGABYTE.format(b"\n")))
    process = start_cli("check", "quantize.py", "--format", "json")
    passed = subprocess.run(["wc", "-c"], stdin=process.stderr, capture_output=True, check=True)
    assert 1 << 30 <= int(passed.stdout) < (1 << 30) + 1000
    assert json.load(process.stdout)["diagnostics"] == []


def test_files_that_are_opened_after_closing_all_hold_nothing_of_ours(light):
    body = "os.closerange(3, 4096)\nfiles = [open(f'{n}.txt', 'w') for n in range(20)]"
    write(light, Case(body))
    assert light.run().flow == "eager"
    assert [path.read_bytes() for path in light.root.glob("*.txt")] == [b""] * 20


def test_a_fork_that_runs_to_the_end_does_not_speak_for_the_script(light):
    write(light, Case("if os.fork():\n    assert os.wait()[1] == 0\n    1 / 0  # here", "ZeroDivision"))
    assert report_of(light.analyze()).failure.message.startswith("ZeroDivisionError")


def test_a_crash_is_placed_in_a_file_whose_name_is_not_ascii(light):
    write(light, case := CASES["segfault"], "modèle 模型/🙂.py")
    location = report_of(light.analyze("modèle 模型/🙂.py")).failure.location
    assert (location.path, location.line) == (str(light.root / "modèle 模型/🙂.py"), case.line)


def test_a_folder_whose_name_is_not_utf_8(light):
    write(light, case := Case(RESULTS + "1 / 0  # here", "ZeroDivision"), name := "caf\udce9/quantize.py")
    report = report_of(light.analyze(name))
    assert (report.failure.location.path, report.failure.location.line) == (str(light.root / name), case.line)


def test_a_library_that_crashes_on_import_is_blamed_on_its_import(light, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "broken.py").write_text(CASES["segfault"].text)
    light.write("quantize.py", "import os\nimport broken")
    failure = report_of(light.analyze(env={"PYTHONPATH": str(site)})).failure
    assert ("SIGSEGV" in failure.message, text_at(failure.location)) == (True, "import broken")


@pytest.mark.torch
def test_torchs_allocator_runs_out_of_memory(project):
    project.write("quantize.py", "import torch\ntorch.empty(1 << 58)")
    failure = report_of(project.analyze()).failure
    assert failure.message.startswith("The script ran out of memory.")
    assert failure.location.line == 2


@pytest.mark.system
@pytest.mark.torch
@pytest.mark.parametrize("light_workers", ["warm"], indirect=True)
def test_a_fork_can_use_the_thread_pools_that_a_library_has_used_on_import(tmp_path, light):
    (site := tmp_path / "site-packages").mkdir()
    (site / "eager.py").write_text(
        "import torch\ntorch.set_num_threads(2)\ntorch.ones(1 << 20).exp().sum()\n"
    )
    body = """
        import eager, threading, torch
        def work():
            gate.wait()
            torch.ones(1 << 20, requires_grad=True).exp().sum().backward()
        gate = threading.Barrier(8)
        threads = [threading.Thread(target=work) for _ in range(8)]
        [each.start() for each in threads], [each.join() for each in threads]
        torch.ones(1 << 20).exp().sum()
        assert torch.get_num_threads() == 2
        """
    light.write("quantize.py", textwrap.dedent(body) + RESULTS)
    for _ in range(5):
        assert (
            light.run(env={"PYTHONPATH": str(site), "OMP_WAIT_POLICY": "passive"}, **{"timeout-s": 20}).flow
            == "eager"
        )
