"""The built extension in a real VS Code, for a user who has torch and none of our packages."""

import re
import venv

import pytest
from playwright.sync_api import expect

from tests.editors.code_server import TRUSTING, vscode
from tests.editors.tools import importable, make_users_venv

pytestmark = pytest.mark.editors


def test_from_the_lens_to_a_fix_and_the_report(project, tmp_path):
    project.copy("weight_range")
    python = make_users_venv(project.root / ".venv")
    theirs = ["torch", "torchao", "executorch"]
    assert importable(python, [*theirs, "qdqlint", "pygls", "msgpack"]) == theirs

    # On a loaded machine, the script is too slow to be run on save unasked.
    with vscode(project.root, tmp_path / "home", TRUSTING | {"qdqlint.runOnSave": "always"}) as window:
        window.open("quantize.py")
        window.click_lens("Analyze with qdqlint", until=window.lens("16.1 dB"))
        expect(window.status.locator(".codicon-warning")).to_be_visible()

        window.open("model.py")
        expect(window.warnings).to_have_count(1)
        expect(window.line("self.expand = ")).to_contain_text(re.compile(r"int8.*\d\sdB"))
        hover = window.hover(window.warnings, "propagated")
        expect(hover).to_contain_text("low-sqnr")
        expect(hover.get_by_text("share one scale")).to_have_count(1)
        expect(hover.get_by_text("Best fix")).to_be_in_viewport(ratio=1)
        expect(hover.locator("table").first).to_contain_text("blocks.1.expand")

        fix = window.quick_fix(window.warnings, "Use per-channel weights for blocks.1.expand (output")
        expect(window.position).to_contain_text("Ln 8,")
        window.click(fix)
        expect(window.status).to_contain_text("stale")
        expect(window.tab).to_have_text(re.compile("quantize.py"))
        window.page.keyboard.press("Control+S")
        window.open("model.py")
        expect(window.line("self.expand = ")).to_be_visible()
        expect(window.warnings).to_have_count(0)
        expect(window.status.locator(".codicon-check")).to_be_visible()
        assert "is_per_channel=True" in (project.root / "quantize.py").read_text()

        window.open("quantize.py")
        window.click_lens(re.compile(r"29\.\d\sdB"), until=window.report_tab)
        window.report.locator('tr[data-layer="head"]').click()
        expect(window.page.locator(".editor-group-container").first.locator(".tab.active")).to_have_text(
            "model.py"
        )
        window.command("View: Focus First Editor Group")
        expect(window.position).to_contain_text("Ln 20,")

        window.command("qdqlint: Show Output")
        expect(window.output).to_contain_text(re.compile(r"output\sSQNR\s16\.\d+\sdB"))


def test_trust_comes_first_and_a_wrong_interpreter_is_named(project, tmp_path):
    project.write("quantize.py", "open('ran', 'w').close()\nimport torch\n\nconvert_pt2e(None)\n")
    project.write(".vscode/settings.json", '{"qdqlint.python": "absent/python"}')
    venv.create(project.root / ".venv", symlinks=True)

    settings = {"security.workspace.trust.startupPrompt": "never", "qdqlint.python": "/my/laptop/python"}
    with vscode(project.root, tmp_path / "home", settings) as window:
        window.open("quantize.py")
        expect(window.page.locator(".part.statusbar")).to_contain_text("Restricted Mode")
        window.command("Extensions: Show Extensions Unsupported By Workspace")
        expect(window.page.locator(".pane", has_text="Disabled in Restricted Mode")).to_contain_text(
            "qdqlint"
        )
        expect(window.status).to_have_count(0)

        window.trust_folder()
        expect(window.status.locator(".codicon-error")).to_be_visible()
        expect(window.status).to_have_attribute("aria-label", re.compile(r"absent/python .* was not found"))

        # The window is remote, and the path in the User settings is of another machine.
        project.write(".vscode/settings.json", "{}")
        expect(window.message("/my/laptop/python")).to_contain_text("from the workspace's .venv")
        expect(window.lens("Analyze with qdqlint")).to_be_visible()
        assert not (project.root / "ran").exists()
        window.click_lens("Analyze with qdqlint", until=window.errors.first)
        hover = window.hover(window.errors, "script-error")
        expect(hover).to_contain_text(".venv/bin/python -m pip install torch")
