"""The oldest and the newest Python, torch and torchao that we support, each with nothing of ours."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
KEEPS_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
"""Their packages are installed uncompiled, since most of their files are never imported."""


@dataclass(frozen=True)
class Environment:
    """One that `scripts/setup-system` makes."""

    name: str
    python_version: str
    pins: Path

    @property
    def python(self):
        return self._folder() / "bin" / "python"

    @property
    def packages(self):
        return self.packages_of(self._folder())

    def packages_of(self, folder):
        """Of an environment with the same Python."""
        return folder / "lib" / f"python{self.python_version}" / "site-packages"

    def _folder(self):
        folder = (ROOT / ".tools" / self.name).resolve()
        if not (folder / "installed").is_file():
            raise FileNotFoundError(f"{folder} is not set up. `scripts/test --system` installs it.")
        return folder


OLDEST = Environment("oldest", "3.10", ROOT / "constraints-oldest.txt")
NEWEST = Environment("newest", "3.14", ROOT / "requirements-newest.txt")
