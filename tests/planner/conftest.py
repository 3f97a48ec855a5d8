import json

import pytest

from qdqlint.cli.main import main
from qdqlint.session.workers import Workers


@pytest.fixture
def fix(project, workers, monkeypatch, capsys):
    """Runs the command in this process, on the suite's warm worker. Gives its status and its JSON."""
    project.write("pyproject.toml", "[tool.qdqlint]\nenv = { PYTEST_CURRENT_TEST = '' }\n")
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))
    monkeypatch.setattr("qdqlint.cli.running.Workers", lambda warm: workers)
    monkeypatch.setattr(Workers, "close", lambda self: None)

    def run(*flags):
        status = main(["fix", "quantize.py", "--format", "json", *flags])
        return status, json.loads(capsys.readouterr().out)

    return run
