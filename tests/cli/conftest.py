import os
import subprocess
import sys

import pytest


@pytest.fixture
def qdqlint(project):
    """Runs the real command in the project's folder, with the project's cache."""

    def run(*arguments):
        env = {**os.environ, "QDQLINT_CACHE_DIR": str(project.cache.folder)}
        command = [sys.executable, "-X", "importtime", *project.program, *arguments]
        return subprocess.run(command, cwd=project.root, env=env, capture_output=True, text=True)

    return run
