"""Ctrl-C and SIGTERM keep what `check` had finished."""

import signal

import pytest

SCRIPT = """\
import time
import torch
import qdqlint

model = torch.nn.Sequential(torch.nn.Linear(8, 8))
qdqlint.compare(model, torch.nn.Sequential(torch.nn.Linear(8, 8)), [torch.randn(4, 8)])
time.sleep(0.5)
print("compared", flush=True)
time.sleep(120)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.system)])
def test_the_results_so_far_are_shown_and_stored_as_partial(project, start_cli, number):
    project.write("quantize.py", SCRIPT)
    process = start_cli("check", "quantize.py")
    assert "compared\n" in process.stderr
    process.send_signal(number)
    output, errors = process.communicate()
    assert process.returncode == 130
    assert "Sequential at quantize.py:6: output" in output
    assert "note: The run was interrupted, so these figures are partial." in output
    assert "Traceback" not in errors

    session = project.session()
    assert session.record.report.conversions
    assert session.staleness() == "the run was interrupted"
    assert not session.is_answered("end")
    assert session.obstacle_to_rerun()
