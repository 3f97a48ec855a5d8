"""The environment with the oldest Python, torch and torchao that we support, and nothing of ours."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".tools" / "oldest"
CONSTRAINTS = ROOT / "constraints-oldest.txt"
PACKAGES = FOLDER / "lib" / "python3.10" / "site-packages"
KEEPS_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
"""Its packages are installed uncompiled, since most of their files are never imported."""


def python():
    if not (FOLDER / "installed").is_file():
        raise FileNotFoundError(f"{FOLDER} is not set up. `scripts/test --system` installs it.")
    return FOLDER / "bin" / "python"
