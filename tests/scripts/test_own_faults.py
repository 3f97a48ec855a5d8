"""Our faults are reported as ours, with a log. The scripts break a part of qdqlint to bring one about."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from qdqlint import __version__
from qdqlint.session import fault_log
from tests.project import diagnostics_of, report_of
from tests.scripts.flows import FLOWS, write
from tests.scripts.worst import RESULTS, Case
from tests.worker.scripts import text_at

OURS = "qdqlint failed, through no fault of the script"
BREAK_A_WRAPPER = """from qdqlint.worker.capture import accesses
working, accesses.intent_of_flags = accesses.intent_of_flags, None
"""
"""Makes every `open` fail in our audit hook."""


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr(fault_log.platformdirs, "user_log_path", lambda name: tmp_path / "logs")
    return tmp_path / "logs"


def log_named_in(message):
    assert OURS in message
    log = Path(re.search(r"attach (.+) to a bug report", message)[1]).read_text()
    assert f"qdqlint {__version__}, Python 3." in log
    return log


def log_of(session):
    (diagnostic,) = (each for each in diagnostics_of(session) if each.code == "script-error")
    assert (report_of(session).failure.kind, diagnostic.line) == ("internal", 1)
    return log_named_in(diagnostic.message)


@pytest.mark.parametrize("handling", ["raise", "raise RuntimeError('no data') from error", "sys.exit(1)"])
def test_an_error_of_ours_that_surfaces_in_the_script(light, handling):
    body = "try:\n    open(__file__)\nexcept Exception as error:\n"
    body += f"    accesses.intent_of_flags = working\n    {handling}"
    light.write("quantize.py", Case(BREAK_A_WRAPPER + body).text)
    assert re.search(r'accesses\.py", line \d+.*TypeError', log_of(light.analyze()), re.DOTALL)


def test_an_error_of_ours_after_the_script(light):
    light.write("quantize.py", "from qdqlint.worker.run import publisher\npublisher.Results = None")
    assert "in publish" in log_of(light.analyze())


def test_a_crash_in_our_code(light):
    body = "from qdqlint.worker.process import preload\npreload.library_modules = os.abort"
    light.write("quantize.py", Case(body).text)
    session = light.analyze()
    assert "SIGABRT" in report_of(session).failure.message
    assert "in publish" in log_of(session)
    assert report_of(session).conversions


def test_the_kernel_ends_us_while_we_measure(light):
    light.write(
        "quantize.py",
        Case(RESULTS + "with capture.listener().recording():\n    os.kill(os.getpid(), 9)").text,
    )
    assert "Memory may have run out" in log_of(light.analyze())


def test_an_error_in_our_measuring_lets_the_script_go_on_and_is_not_hidden_by_its_own(project):
    body = """
        from quantizing import *
        from qdqlint.worker.compare.measure import Measurement
        Measurement.add = None
        check("eager", noise())
        raise ValueError("the script's own")
        """
    write(project, body)
    session = project.analyze()
    assert re.search(r"analysis\.py.*TypeError.*torch 2\.", log_of(session), re.DOTALL)
    assert "oracle" in project.output
    assert "the script's own" in report_of(session).failure.message


@pytest.mark.parametrize(
    "mistake",
    [
        *(f"quantize({flow!r}, Net(), noise())(torch.ones(3, 3, 3))" for flow in FLOWS[1:]),
        "prepare_pt2e(torch.export.export(Net(), tuple(noise(1))).module(), None)",
        "prepare_pt2e(Net())",
        "quantize_(Net(), 'int8')",
        "quantize_fx.convert_fx(Net())",
        "quantization.convert(Net(), mapping={}, convert_custom_config_dict=3)",
        "torch.jit.load('missing.pt')",
        "copy.deepcopy(Net()).__setattr__('first', 3)",
        "__import__('qdqlint').compare(Net(), 3, noise())",
        "__import__('qdqlint').compare(Net(), Net(), [torch.ones(3, 3)])",
    ],
)
def test_the_scripts_mistakes_pass_through_our_wrappers_as_its_own(project, mistake):
    write(project, f"from quantizing import *\n{mistake}")
    failure = report_of(project.analyze(measures=["weight"])).failure
    assert failure.kind == "raised", failure.traceback
    reaches_forward = "torch.ones(3, 3" in mistake and "'fx'" not in mistake  # FX writes its own `forward`.
    assert ("self.first(" if reaches_forward else mistake) in text_at(failure.location)


@pytest.mark.no_torch
def test_an_error_in_the_command_line(project, start_cli):
    project.write("quantize.py", RESULTS)
    program = "import sys; from qdqlint.cli import check, main; check.Offers = None; sys.exit(main.main())"
    process = start_cli("check", "quantize.py", program=("-c", program))
    said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (2, False)
    assert re.search(r"check\.py.*TypeError", log_named_in(said), re.DOTALL)
    assert str(project.cache.folder) in said


def test_a_reader_that_leaves_early_is_no_fault():
    command = [sys.executable, "-m", "qdqlint", "rule", "low-sqnr"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_logs_are_bounded_and_one_that_cannot_be_written_goes_to_stderr(logs, capsys, monkeypatch):
    monkeypatch.delenv("QDQLINT_CACHE_DIR", raising=False)
    for index in range(30):
        message = fault_log.own_fault(ValueError(f"{index}\n" + "x" * 300_000))
    assert "ValueError: 29" in log_named_in(message)
    assert len(sizes := [file.stat().st_size for file in logs.iterdir()]) == 20
    assert max(sizes) < 210_000

    logs.rename(logs.with_name("old"))
    logs.touch()
    assert "could not be written" in fault_log.own_fault(KeyError("lost"))
    assert "KeyError: 'lost'" in capsys.readouterr().err
