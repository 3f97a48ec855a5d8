import os
import sys

from qdqlint.worker.backends.isolation import isolated


def test_native_work_is_forked_only_where_libraries_survive_that(monkeypatch):
    assert isolated(os.getpid) != os.getpid()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert isolated(os.getpid) == os.getpid()
