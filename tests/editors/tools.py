"""The programs that these tests drive, and an interpreter like a user's."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
VSIX = ROOT / "vscode-extension" / "qdqlint.vsix"
PATIENCE_S = 240
"""For each condition. Importing torch on a loaded machine takes most of it."""

OUR_PACKAGES = ("qdqlint", "pygls", "lsprotocol", "cattr", "msgpack")
_REMEDY = "`scripts/test --editors` installs what these tests need."


def program(name):
    found = shutil.which(name, path=ROOT / ".tools/editors/bin") or shutil.which(name)
    if not found:
        raise FileNotFoundError(f"{name} is neither in .tools/editors nor on PATH. {_REMEDY}")
    return found


def extension():
    if not VSIX.is_file():
        raise FileNotFoundError(f"{VSIX} is not built. {_REMEDY}")
    return VSIX


def make_users_venv(folder):
    """Links to this environment's packages, but for ours. Returns its interpreter."""
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in OUR_PACKAGES):
            (site_packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def importable(python, names):
    probe = "import sys, importlib.util; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    found = subprocess.check_output([python, "-c", probe, *names], cwd=python.parent, env=environment())
    return found.decode().split()


def environment(**added):
    """Without what would lead an editor to our packages, or to the editor that the tests run in."""
    ours = ("PYTHONPATH", "VIRTUAL_ENV", "VSCODE_", "CODE_SERVER_", "NVIM", "VIM")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {name: str(value) for name, value in added.items()}
