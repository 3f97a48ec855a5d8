"""Where float weights are put on disk."""

import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest

from qdqlint.worker.flows.in_place import spill

DATA = memoryview(bytes(range(256)) * 33)


@pytest.mark.parametrize("usual", ["/dev/shm", "/nonexistent"])
def test_a_folder_in_memory_or_a_missing_one_is_passed_over(monkeypatch, usual):
    monkeypatch.setattr(tempfile, "tempdir", usual)
    monkeypatch.delenv("TMPDIR", raising=False)
    first, second = spill.write(DATA), spill.write(DATA[1:])
    assert (first.mapped()[:], second.mapped()[:]) == (bytes(DATA), bytes(DATA[1:]))
    status = os.fstat(first.file.stream.fileno())
    assert (status.st_dev, status.st_nlink) == (os.stat("/var/tmp").st_dev, 0)


def test_half_of_the_free_space_is_left_to_the_script(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2 * len(DATA) - 1))
    with pytest.raises(spill.NoRoomError, match="over half of its free space"):
        spill.write(DATA)
