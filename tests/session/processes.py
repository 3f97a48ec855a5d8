"""Watches processes that a script has named."""

import re
import time
from pathlib import Path

import pytest

from qdqlint.session.workers import CancelledError, RunCallbacks

SLEEPER = """
import os, subprocess, time
child = subprocess.Popen(["sleep", "120"])
os.write(2, f"pids {os.getpid()} {child.pid}\\n".encode())
time.sleep(120)
"""


def pids_in(output):
    return [int(pid) for pair in re.findall(r"pids (\d+) (\d+)\n", output) for pid in pair]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_all_end(pids):
    assert pids
    deadline = time.monotonic() + 15
    while (left := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert left == []


def interrupt(session, act, count=2):
    """Analyzes, and calls `act` with the observer once the script has named `count` pids. Returns those."""
    printed = []

    def hear(text):
        was_short = len(pids_in("".join(printed))) < count
        printed.append(text)
        if was_short and len(pids_in("".join(printed))) >= count:
            act(observer)

    observer = RunCallbacks(output=hear)
    try:
        session.analyze(observer)
    except CancelledError:
        assert observer.cancelled.is_set()
    else:
        if observer.cancelled.is_set():
            pytest.fail("the run was not cancelled")
    return pids_in("".join(printed))


def cancel(observer):
    observer.cancelled.set()
