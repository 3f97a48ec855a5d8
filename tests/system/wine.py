"""Windows' own Python under Wine, with torch, and with qdqlint from the working tree."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".tools" / "windows"
_PATIENCE_S = 300
_RUNTIMES = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140"
"""Microsoft's own come with this Python. With Wine's, torch crashes when it catches a C++ exception."""


def windows_path(path):
    """Wine shows this machine's files as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """A Windows of its own in `folder`, so that closing it ends no other program under Wine."""

    def __init__(self, folder):
        if not (FOLDER / "installed").is_file():
            raise FileNotFoundError(f"{FOLDER} is not set up. `scripts/setup-windows` installs it.")
        self.python = ["wine", str(FOLDER / "python" / "python.exe")]
        self.env = {
            **{name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ},
            "LANG": "C.UTF-8",  # Windows' code page is then 1252.
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": windows_path(ROOT / "lsp_server"),
            "WINEDEBUG": "-all",
            "WINEPREFIX": str(folder),
            # Wine 8 lacks parts of WMI, of the C runtime, and of what OpenMP asks about processors.
            # Its debugger would hold a crashed process, and .NET and the browser would be downloaded.
            "WINEDLLOVERRIDES": f"wbemprox,winedbg.exe,mscoree,mshtml=d;{_RUNTIMES}=n,b",
            "KMP_AFFINITY": "disabled",
        }
        # Its services are started here, or they would inherit a test's pipes and keep them open.
        folder.mkdir(exist_ok=True)
        self._administer("wineserver", "--persistent")
        self._administer("wine", "winecfg", "-v", "win10")

    def run(self, *arguments, cwd, env=None):
        """Python's output stays bytes, since its encoding is under test."""
        return subprocess.run(
            [*self.python, *arguments],
            cwd=cwd,
            env={**self.env, **(env or {})},
            input=b"",
            capture_output=True,
            timeout=_PATIENCE_S,
        )

    def close(self):
        self._administer("wineserver", "--kill")

    def _administer(self, *command):
        nothing = subprocess.DEVNULL
        streams = {"stdin": nothing, "stdout": nothing, "stderr": nothing}
        subprocess.run(command, env=self.env, check=True, timeout=_PATIENCE_S, **streams)
