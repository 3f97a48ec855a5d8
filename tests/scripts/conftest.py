import os
import subprocess
import sys

import pytest

from qdqlint.session.workers import Workers
from tests.project import Project


@pytest.fixture(scope="module", params=["warm", "cold"])
def light_workers(request):
    """They never import torch."""
    workers = Workers(warm=request.param == "warm")
    yield workers
    workers.close()


@pytest.fixture
def light(tmp_path, light_workers):
    return Project(tmp_path, light_workers)


@pytest.fixture
def start_cli(project):
    """Starts the real command in the project's folder, with the project's cache."""
    started = []

    def start(*arguments, program=("-m", "qdqlint"), **streams):
        env = {**os.environ, "QDQLINT_CACHE_DIR": str(project.cache.folder)}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [sys.executable, *program, *arguments]
        started.append(subprocess.Popen(command, cwd=project.root, env=env, errors="replace", **streams))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
