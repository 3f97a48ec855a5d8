"""Progress with the time left, where stderr is no terminal."""

import pytest

from qdqlint.cli.progress_lines import ProgressLines
from qdqlint.session.workers.time_left import Countdown, StageClock

pytestmark = pytest.mark.no_torch


def test_a_long_stage_gets_a_few_lines_with_its_time_left():
    written, now = [], [0.0]
    clock = StageClock(ProgressLines(written.append, lambda: now[0]).progress, lambda: now[0])
    for step in range(100):
        now[0] = 2.0 * step
        clock.report("Comparing", step / 100)
    assert written[:2] == ["qdqlint: Comparing\n", "qdqlint: Comparing, about 3 min left\n"]
    assert written[-1] == "qdqlint: Comparing, about 18 s left\n"
    assert len(written) == 8


def test_a_trial_that_takes_longer_than_expected_promises_nothing():
    said, now = [], [0.0]
    countdown = Countdown(lambda *progress: said.append(progress), "Trial 1", 20.0, lambda: now[0])
    for now[0] in (5.0, 60.0):
        countdown.report("Exporting", None)
    assert said == [("Trial 1, about 20 s left", 0), ("Trial 1, about 15 s left", 0.25), ("Trial 1", 0.95)]


def test_progress_waits_for_the_end_of_the_scripts_line():
    written = []
    lines = ProgressLines(written.append)
    lines.output("accuracy: ")
    lines.progress("Comparing", None)
    lines.output("0.9\nloss: ")
    lines.progress("Checking", None)
    lines.close()
    assert "".join(written) == "accuracy: 0.9\nqdqlint: Comparing\nloss: \nqdqlint: Checking\n"
