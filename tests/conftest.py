import signal
import sys

import pytest

from qdqlint.session.workers import Workers
from tests.editor import Editor
from tests.project import Project
from tests.recordings import replay

pytest_plugins = ["tests.quick"]


def pytest_configure():
    # A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under PYTHONDONTWRITEBYTECODE, each process would spend seconds rewriting every assertion anew.
    sys.dont_write_bytecode = False


@pytest.fixture(scope="session")
def workers():
    """One warm worker for the whole suite, which spares every test the import of torch."""
    shared = Workers()
    yield shared
    shared.close()


@pytest.fixture
def project(request, tmp_path, workers, monkeypatch):
    """In a test that is marked `recorded`, recordings answer every run."""
    project = Project(tmp_path, workers)
    if request.node.get_closest_marker("recorded"):
        monkeypatch.setattr(Workers, "run", replay.run)
        project.program = replay.PROGRAM
    return project


@pytest.fixture
async def editor(project):
    started = await Editor(project.root).start(project.cache.folder, program=project.program)
    yield started
    await started.stop()
