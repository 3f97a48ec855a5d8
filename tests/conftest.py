import signal

import pytest

from qdqlint.session.workers import Workers
from tests.project import Project


def pytest_configure():
    # A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def workers():
    """One warm worker for the whole suite, which spares every test the import of torch."""
    shared = Workers()
    yield shared
    shared.close()


@pytest.fixture
def project(tmp_path, workers):
    return Project(tmp_path, workers)
