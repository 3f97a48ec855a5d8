"""The environment that `scripts/setup-llm` makes, which has nothing of ours."""

import os
import subprocess
from pathlib import Path

from tests.project import Project

PYTHON = (Path(__file__).parents[2] / ".tools" / "llm").resolve() / "bin" / "python"
KEEPS_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
"""Its packages are installed uncompiled, since most of their files are never imported."""


class LlmProject(Project):
    """A project whose scripts run in that environment."""

    def copy(self, case):
        return super().copy(Path(__file__).with_name("cases") / case)

    def session(self, script="quantize.py", **settings):
        return super().session(script, **{"python": str(PYTHON), "env": KEEPS_BYTECODE, **settings})

    def run_plain(self, script="quantize.py", *arguments):
        """What the script prints without qdqlint. Its imports alone take many seconds."""
        command, env = [PYTHON, script, *arguments], os.environ | KEEPS_BYTECODE
        done = subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout
