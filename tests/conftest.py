import pytest

from qdqlint.session.workers import Workers
from tests.project import Project


@pytest.fixture(scope="session")
def workers():
    """One warm worker for the whole suite, which spares every test the import of torch."""
    shared = Workers()
    yield shared
    shared.close()


@pytest.fixture
def project(tmp_path, workers):
    return Project(tmp_path, workers)
