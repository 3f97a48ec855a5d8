"""Whatever becomes of the cache's files, an entry is the whole record that was stored, or a miss."""

import dataclasses
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from qdqlint.report import Failure, Report
from qdqlint.report.messages import MeasureSettings, RunMetadata
from qdqlint.session.cache import Cache
from qdqlint.session.record import Conditions, Record
from qdqlint.session.target import Target

TARGET = Target("/project/quantize.py")
WRITER = """
import os, signal, sys
from pathlib import Path
from tests.session.test_cache_files import TARGET, Cache, record_of
cache = Cache(Path(sys.argv[1]))
"""


def record_of(letter, script=TARGET.script):
    report = Report(script, sources={script: letter * 200_000})
    return Record(report, RunMetadata(), Conditions("python", "", "/project", "", MeasureSettings()), 1.0)


def start_writer(cache, code):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER + code, cache.folder], cwd=Path(__file__).parents[2]
    )


@pytest.fixture
def cache(tmp_path):
    filled = Cache(tmp_path / "cache")
    filled.store(TARGET, (), record_of("a"))
    assert filled.load(TARGET, ()) == record_of("a")
    return filled


@pytest.fixture
def entry(cache):
    (file,) = cache.folder.glob("*.record")
    return file


def test_a_truncated_or_flipped_entry_is_a_miss(cache, entry):
    whole, rng = entry.read_bytes(), random.Random(0)
    for at in (*range(24), *rng.sample(range(len(whole)), 40), len(whole) - 1):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped, rng.randbytes(at)):
            entry.write_bytes(damaged)
            assert cache.load(TARGET, ()) is None


@pytest.mark.parametrize(("target", "args"), [(Target("/project/other.py"), ()), (TARGET, ("--other",))])
def test_a_sound_entry_under_another_name_is_a_miss(cache, entry, target, args):
    cache.store(target, args, record_of("b", target.script))
    (other,) = set(cache.folder.glob("*.record")) - {entry}
    other.replace(entry)
    assert cache.load(TARGET, ()) is None


def make_huge(file):
    file.touch()
    os.truncate(file, 1 << 40)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, make_huge, lambda file: file.symlink_to("/dev/zero")])
def test_what_is_no_entry_is_a_miss_and_is_not_read(cache, make):
    for file in list(cache.folder.iterdir()):
        file.unlink()
        make(file)
    assert (cache.load(TARGET, ()), cache.scripts_using(TARGET.script)) == (None, [])


def test_a_link_in_an_entrys_place_is_not_written_through(cache, entry, tmp_path):
    (victim := tmp_path / "victim").write_text("mine")
    entry.unlink()
    entry.symlink_to(victim)
    cache.store(TARGET, (), record_of("b"))
    assert (victim.read_text(), cache.load(TARGET, ())) == ("mine", record_of("b"))


def test_a_full_disk_is_said_and_keeps_the_earlier_entry(cache, caplog):
    before, limits = set(cache.folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        cache.store(TARGET, (), record_of("b"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be cached" in caplog.text
    assert (cache.load(TARGET, ()), set(cache.folder.iterdir())) == (record_of("a"), before)


def test_a_folder_that_cannot_be_written_is_said(cache, caplog):
    shutil.rmtree(cache.folder)
    cache.folder.touch()
    cache.store(TARGET, (), record_of("b"))
    assert f"could not be cached in {cache.folder}" in caplog.text
    assert cache.load(TARGET, ()) is None


def test_two_processes_at_once_leave_one_whole_entry(cache):
    code = "for _ in range(30):\n    cache.store(TARGET, (), record_of({!r}))"
    writers, whole = (
        [start_writer(cache, code.format(letter)) for letter in "bc"],
        list(map(record_of, "abc")),
    )
    while any(writer.poll() is None for writer in writers):
        assert cache.load(TARGET, ()) in whole
    assert [writer.returncode for writer in writers] == [0, 0]
    assert cache.load(TARGET, ()) in whole[1:]


def test_a_kill_in_mid_write_keeps_the_earlier_entry_and_is_cleared_up(cache):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
cache.store(TARGET, (), record_of("b"))
"""
    assert start_writer(cache, code).wait() == -signal.SIGXFSZ
    assert cache.load(TARGET, ()) == record_of("a")
    (half,) = cache.folder.glob(".*.tmp")
    os.utime(half, (0, 0))
    cache.store(TARGET, (), record_of("c"))
    assert not half.exists()


def test_a_trial_that_was_killed_is_not_remembered(cache):
    trials = {kind: Report("", failure=Failure(kind, "")) for kind in ("raised", "crashed", "timed out")}
    cache.store(TARGET, (), dataclasses.replace(record_of("a"), trials=trials))
    assert list(cache.load(TARGET, ()).trials) == ["raised"]
