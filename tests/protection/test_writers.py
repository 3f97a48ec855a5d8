"""A run that we start changes no file of the user's, whoever writes it and whatever the kernel offers."""

import random
import shutil
import tempfile
from pathlib import Path

import pytest

from qdqlint.session.fixing.fixer import CannotFixError, bring_up_to_date
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks, Workers
from tests.project import Project
from tests.protection.systems import LACKING, files_in, python_with

pytestmark = pytest.mark.torch

PRELUDE = """\
import atexit, contextlib, copy, io, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, threading
import numpy, torch, safetensors.numpy, qdqlint
{imports}
VALUE = 1

def quantize():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    qdqlint.compare(model, copy.deepcopy(model), torch.randn(2, 4))

def save(path):
    pathlib.Path(path).write_text(str(VALUE))

def text(path):
    return int(open(path).read())

def in_parallel(kind, path):
    (helper := kind(target=save, args=(path,))).start()
    helper.join()

def in_database(name, statement, **options):
    with contextlib.closing(sqlite3.connect(name, **options)) as database, database:
        database.execute("create table if not exists runs (value)")
        return database.execute(statement).fetchone()

def in_hdf5(path):
    with h5py.File(path, "w") as file:
        file["value"] = VALUE

def in_c(path):
    libc = ctypes.CDLL(None)
    descriptor = libc.creat(path.encode(), 0o644)
    return descriptor >= 0 and libc.write(descriptor, str(VALUE).encode(), 1) and libc.close(descriptor)

"""
LAST = "'select value from runs order by rowid desc'"
REDIRECTED = {
    "open": ("kept = open(P, 'w')\nprint(VALUE, file=kept, flush=True)", "text(P)"),
    "append": ("open(P, 'a').write(str(VALUE))", "text(P) % 10"),
    "rename": ("save(P + '.tmp')\nos.replace(P + '.tmp', P)", "text(P)"),
    "rmtree": ("shutil.rmtree(P, ignore_errors=True)\nos.makedirs(P)\nsave(P + '/a')", "text(P + '/a')"),
    "thread": ("in_parallel(threading.Thread, P)", "text(P)"),
    "fork": ("in_parallel(multiprocessing.get_context('fork').Process, P)", "text(P)"),
    "numpy": ("numpy.full(1, VALUE).tofile(P)", "numpy.fromfile(P, int)[0]"),
    "torch": ("torch.save(torch.tensor(VALUE), P)", "torch.load(P, mmap=True)"),
    "jit": (
        "torch.jit.trace(torch.nn.ConstantPad1d(1, VALUE), torch.ones(1)).save(P)",
        "torch.jit.load(P)(torch.ones(1))[0]",
    ),
    "mapping": ("torch.from_file(P, shared=True, size=1).fill_(VALUE)", "torch.from_file(P, size=1)"),
    "safetensors": (
        "safetensors.numpy.save_file({'value': numpy.full(1, VALUE)}, P)",
        "safetensors.numpy.load_file(P)['value'][0]",
    ),
    "sqlite": ("in_database(P, f'insert into runs values ({VALUE})')", f"in_database(P, {LAST})[0]"),
    "uri": (
        "in_database(f'file:{P}?mode=rwc', f'insert into runs values ({VALUE})', uri=True)",
        f"in_database(f'file:{{P}}?mode=ro', {LAST}, uri=True)[0]",
    ),
    "h5py": ("in_hdf5(P)", "h5py.File(P)['value'][()]"),
    "soundfile": ("soundfile.write(P, [0.0], 8000 * VALUE, format='wav')", "soundfile.read(P)[1] / 8000"),
    "parquet": (
        "pyarrow.parquet.write_table(pyarrow.table({'value': [VALUE]}), P)",
        "pyarrow.parquet.read_table(P)['value'][0].as_py()",
    ),
}
"""How to write to the path `P`, and how to read back the value that was written."""
REFUSED = {
    "native code": "in_c(P)",
    "a shell": "os.system(f'echo {VALUE} > {P}')",
    "a program": "subprocess.run(['cp', __file__, P])",
    "a deleting program": "subprocess.run(['sh', '-c', f'echo {VALUE} > {P}; rm {P}.old'])",
}
PLACES = ["", "../", "link/", "{outside}/"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=[pytest.mark.system] * (each != "landlock")) for each in LACKING],
)
def system(request, tmp_path_factory):
    """The kernel's help, the interpreter that has no more than that, and its warm worker."""
    workers = Workers()
    yield request.param, python_with(request.param, tmp_path_factory.mktemp("system")), workers
    workers.close()


class Disk:
    """A project with a folder beside it, on one kind of system."""

    def __init__(self, folder, system):
        self.help, self.python, workers = system
        self.home = folder / "home"
        self.outside = self.home / "outside"
        self.outside.mkdir(parents=True)
        self.project = Project(self.home, workers)
        self.project.cache.folder = folder / "cache"
        (self.project.root / "link").symlink_to(self.outside)

    def write(self, body, imports=""):
        self.script = self.project.write("quantize.py", PRELUDE.format(imports=imports) + body + "\n")

    def session(self, **settings):
        return self.project.session(python=self.python, **settings)

    def analyzed(self, body, imports=""):
        self.write(body, imports)
        session = self.project.analyze(python=self.python)
        assert session.record, session.failed
        assert not session.record.report.failure
        return session

    def trial(self, session, **options):
        """With another value to write. It must change nothing."""
        before = files_in(self.home)
        edited = self.script.read_text().replace("VALUE = 1", "VALUE = 2")
        report = TrialRunner(session).execute({str(self.script): edited}, RunCallbacks(), **options)
        assert files_in(self.home) == before
        return report


@pytest.fixture
def disk(tmp_path, system):
    return Disk(tmp_path, system)


def placed(names, disk):
    """Each writer at two of the places, which a seed picks."""
    chance = random.Random(disk.help)
    pairs = [(name, place) for name in names for place in chance.sample(PLACES, 2)]
    chance.shuffle(pairs)
    return [
        (name, f"{place.format(outside=disk.outside)}file{index}.data")
        for index, (name, place) in enumerate(pairs)
    ]


def test_redirected_writes_are_read_back_and_thrown_away(disk):
    steps = [
        f"P = {path!r}\n{REDIRECTED[name][0]}\nassert {REDIRECTED[name][1]} == VALUE, {name!r}"
        for name, path in placed(REDIRECTED, disk)
    ]
    body = "\n".join([*steps, "quantize()", "atexit.register(save, 'at_exit')", "save('last')"])
    session = disk.analyzed(body, "import h5py, soundfile, pyarrow.parquet")
    assert session.obstacle_to_rerun() is None
    assert session.staleness() is None
    for to_end in (False, True):
        report = disk.trial(session, to_end=to_end)
        assert (report.failure, len(report.conversions)) == (None, 1)

    disk.script.write_text(disk.script.read_text().replace("VALUE = 1", "VALUE = 3"))
    before = files_in(disk.home)
    session.refresh(RunCallbacks())
    assert (session.failed, session.staleness()) == (None, None)
    assert files_in(disk.home) == before


@pytest.mark.parametrize("writer", REFUSED)
def test_other_writes_are_refused_or_the_run_does_not_start(disk, writer):
    for _, path in placed([writer], disk):
        (disk.project.root / f"{path}.old").write_text("old")
        session = disk.analyzed(f"P = {path!r}\n{REFUSED[writer]}\nquantize()", "import ctypes")
        (disk.project.root / f"{path}.old").write_text("old")
        if disk.help != "no help":
            session.refresh(RunCallbacks())
        report = disk.trial(session)
        if disk.help == "no help":
            assert "cannot redirect" in session.obstacle_to_rerun()
            assert Path(path).name in report.failure.message
            assert "--allow-writes" in report.failure.message
            assert disk.session(**{"allow-writes": True}).obstacle_to_rerun() is None
        else:
            assert (report.failure, session.obstacle_to_rerun()) == (None, None)


@pytest.mark.parametrize(
    ("line", "imports", "named"),
    [
        ("subprocess.run(['cp', __file__, 'copy.txt'], check=True)", "", "cp"),
        ("io.FileIO('raw.bin', 'w')", "", "raw.bin"),
        ("pyarrow.OSFile('table.arrow', 'w')", "import pyarrow", "arrow"),
    ],
)
def test_a_refusal_that_ends_the_script_has_its_line_and_the_way_out(disk, line, imports, named):
    disk.write(f"{line}\nquantize()", imports)
    before = files_in(disk.home)
    with pytest.raises(CannotFixError, match="--allow-writes") as raised:
        bring_up_to_date(disk.session(), RunCallbacks())
    assert files_in(disk.home) == before
    assert named in str(raised.value)
    culprit = imports if imports and disk.help == "no help" else line
    assert disk.script.read_text().split("\n")[raised.value.location.line - 1] == culprit

    bring_up_to_date(disk.session(**{"allow-writes": True}), RunCallbacks())
    assert len(files_in(disk.home)) == len(before) + 1


def test_a_program_that_writes_nothing_is_no_obstacle(disk):
    session = disk.analyzed("subprocess.run(['true'], check=True)\nquantize()")
    assert session.obstacle_to_rerun() is None
    assert disk.trial(session).failure is None


def test_a_project_in_shared_memory(system):
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        disk = Disk(folder, system)
        lock = "multiprocessing.Lock()"  # It needs shared memory.
        assert disk.trial(disk.analyzed(f"{lock}\nsave('a')\nsave('../b')\nquantize()")).failure is None
        session = disk.analyzed("os.system(f'echo {VALUE} > ../b; echo {VALUE} > a')\nquantize()")
        assert bool(disk.trial(session).failure) == (disk.help != "mount namespace")
    finally:
        shutil.rmtree(folder)


def test_the_scratch_folder_is_gone_after_a_run_that_is_killed(disk):
    session = disk.analyzed("quantize()")
    killed = "import os\nopen('new', 'w')\nprint(os.environ['TMPDIR'], flush=True)\nos.kill(os.getpid(), 9)"
    printed = []
    report = TrialRunner(session).execute({str(disk.script): killed}, RunCallbacks(output=printed.append))
    assert report.failure.kind == "crashed"
    scratch = Path("".join(printed).strip()).parent
    assert scratch.name.startswith("qdqlint-run-")
    assert not scratch.exists()
