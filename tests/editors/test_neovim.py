"""Headless Neovim, with the configuration that the manual gives."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.editors.library import LIBRARY_SCRIPT
from tests.editors.tools import PATIENCE_S, ROOT, environment, program

pytestmark = pytest.mark.editors


def documented_configuration():
    (block,) = re.findall(r"```lua\n(.*?)```", (ROOT / "docs/lsp.md").read_text(), re.DOTALL)
    return block


def test_diagnostics_hover_and_a_fix(project, tmp_path):
    # On a loaded machine, the script is too slow to be run on save unasked.
    project.copy("weight_range").write("pyproject.toml", '[tool.qdqlint]\nrun-on-save = "always"')
    project.write("library.py", LIBRARY_SCRIPT)
    (tmp_path / "init.lua").write_text(documented_configuration())
    env = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        QDQLINT_CACHE_DIR=project.cache.folder,
        **{f"XDG_{kind}_HOME": tmp_path / kind for kind in ("CONFIG", "DATA", "STATE", "CACHE")},
    )
    command = [program("nvim"), "--headless", "-n", "-u", tmp_path / "init.lua"]
    command += ["-l", Path(__file__).with_name("neovim_user.lua"), str(PATIENCE_S)]
    neovim = subprocess.run(
        command, cwd=project.root, env=env, capture_output=True, text=True, timeout=4 * PATIENCE_S
    )
    assert neovim.returncode == 0, neovim.stderr
    seen = json.loads(neovim.stdout)

    (diagnostic,) = seen["diagnostics"]
    assert (diagnostic["code"], diagnostic["lnum"], diagnostic["col"]) == ("low-sqnr", 7, 8)
    assert "blocks.1.expand" in diagnostic["message"]
    assert "| blocks.1.expand " in seen["hover"]
    assert "zero point" in seen["hover"]
    assert re.search(r"int8.*\d dB", seen["hint"])
    assert seen["fix"].startswith("Use per-channel weights for all layers (output 16.1 → 30.")
    assert "is_per_channel=True" in (project.root / "quantize.py").read_text()
    assert [each["code"] for each in seen["diagnostics_after_fix"]] == ["weak-calibration"]
    assert seen["report"].lower() == "<!doctype html>"
    assert seen["is_edited_by_command"]
    assert "The edit is applied. Save quantize.py" in seen["fix_message"]
    assert "output SQNR 16." in seen["output"]
    assert "── The result of fixing quantize.py ──" in seen["output"]
    assert "(3): Linear(in_features=32, out_features=4" in seen["outline"]
    assert "zero point" in seen["outline_hover"]
