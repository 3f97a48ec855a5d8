"""Ending a worker where there are no process groups, as on Windows."""

import os
import subprocess

import pytest

from qdqlint.session.workers import host


@pytest.mark.parametrize("taskkill", ["exit 1", "exec sleep 600"])
def test_a_worker_ends_though_taskkill_fails_or_hangs(tmp_path, monkeypatch, taskkill):
    (tool := tmp_path / "taskkill").write_text(f"#!/bin/sh\n{taskkill}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(host, "has_process_groups", lambda: False)
    monkeypatch.setattr(host, "_TASKKILL_S", 0.2)
    worker = subprocess.Popen(["sleep", "600"])
    host.kill_tree(worker)
    assert worker.wait(60) < 0
