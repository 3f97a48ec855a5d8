import pytest

from tests.llm.environment import PYTHON, LlmProject


@pytest.fixture
def project(tmp_path, workers):
    assert PYTHON.is_file(), f"{PYTHON} is missing. `scripts/test --llm` installs it."
    return LlmProject(tmp_path, workers)
