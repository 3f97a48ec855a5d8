"""What VS Code shows as scripts fail, change and are fixed. The tests share one window."""

import re

import pytest
from playwright.sync_api import expect

from tests.editors.code_server import TRUSTING, stall_server, vscode
from tests.editors.tools import ROOT, make_users_venv

pytestmark = pytest.mark.editors

EXAMPLE = (ROOT / "vscode-extension/walkthrough/quantize.py").read_text()
MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, 128)
        self.hidden = nn.Linear(128, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.hidden(self.stem(x).relu()).relu())


def load():
    torch.manual_seed(0)
    net = Net().eval()
    net.stem.weight.data[0] = net.stem.bias.data[0] = 0
    net.hidden.weight.data[5, 0] = 8
    return net
"""
SCRIPT = """\
import torch
from model import load
from torchao.quantization import Int8WeightOnlyConfig, PerTensor, quantize_

model = load()
quantize_(model, Int8WeightOnlyConfig(granularity=PerTensor()))
model(torch.randn(64, 64))
print("done")
"""
TIMM_MODEL = """\
import torch
from timm.layers import Mlp


def load():
    torch.manual_seed(0)
    net = Mlp(64, 128, 64).eval()
    net.fc1.weight.data[0] = net.fc1.bias.data[0] = 0
    net.fc2.weight.data[5, 0] = 8
    return net
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("vscode").resolve()


@pytest.fixture(scope="module")
def shared_window(home):
    """A remote window, in which only the User settings name an interpreter that has torch."""
    (home / "project").mkdir()
    python = make_users_venv(home / "venv")
    # On a loaded machine, a script is too slow to be run on save unasked.
    settings = {"qdqlint.python": str(python), "qdqlint.runOnSave": "always"}
    with vscode(home / "project", home, TRUSTING | settings) as window:
        yield window


@pytest.fixture
def window(shared_window, tmp_path):
    yield shared_window
    shared_window.page.screenshot(path=tmp_path / "last-seen.png")
    shared_window.page.keyboard.press("Escape")  # A menu that a failed test left open takes all clicks.
    shared_window.save()
    shared_window.command("View: Close All Editor Groups")
    shared_window.page.keyboard.press("Escape")  # It hides the messages.


@pytest.fixture
def write(home):
    def write(folder, script=SCRIPT, model=MODEL):
        (path := home / "project" / folder).mkdir()
        (path / "quantize.py").write_text(script)
        (path / "model.py").write_text(model)
        return path / "quantize.py"

    return write


def analyze(window, folder):
    window.open(f"{folder}/quantize.py")
    window.click_lens("Analyze with qdqlint", until=window.lens("Re-run"))


def expect_at(window, name, line):
    """In the editor beside the report."""
    window.command("View: Focus First Editor Group")
    expect(window.tab).to_contain_text(name)
    expect(window.position).to_contain_text(f"Ln {line},")


def test_the_walkthrough_leads_to_a_measured_fix_and_overwrites_nothing(window, home):
    window.command("qdqlint: Get Started")
    window.step("Open the example", "Open the Example")
    expect(window.line("class Classifier")).to_be_visible()
    window.step("Read the warning", "Show the Warning")
    expect(window.message("no warning now")).to_be_visible()
    step = window.step("Analyze it", "Analyze the Example")
    expect(step.locator(".complete")).to_be_visible()
    hover = window.editor.locator(".monaco-hover:visible", has_text=re.compile("hidden.*Best fix"))
    window.step("Read the warning", "Show the Warning", until=hover)

    window.go_to_line(1)
    stall_server(home, seconds=3)
    step = window.step("Apply a measured fix", "Show the Fixes")
    # Until its trial is over, a fix shows an estimate.
    fix, measured = window.choices.first, re.compile(r"for all layers\s*output \d+\.\d → (\d+\.\d) dB")
    expect(fix).to_contain_text(measured)
    promised = measured.search(fix.inner_text())[1]
    fix.click()
    expect(window.status).to_contain_text("stale")
    expect(step.locator(".complete")).to_have_count(0)
    window.save()
    expect(step.locator(".complete")).to_be_visible()
    window.step("See the report", "Open the Report")
    expect(window.report.locator("#change")).to_contain_text(promised)

    (first,) = home.glob("data/**/example-*/quantize.py")
    fixed = first.read_text()
    window.command("qdqlint: Get Started")
    window.step("Open the example", "Open the Example")
    expect(window.editor).to_have_attribute("data-uri", re.compile("example-2"))
    assert first.read_text() == fixed != EXAMPLE
    assert (first.parents[1] / "example-2/quantize.py").read_text() == EXAMPLE


def test_the_status_bar_and_the_report_follow_the_active_file(window, write):
    write("left")
    write("right", SCRIPT.replace("granularity=PerTensor()", ""))
    analyze(window, "left")
    window.click_lens("Report", until=window.report_tab)
    expect(window.report.locator("#verdict")).to_contain_text("hidden")

    window.command("View: Focus First Editor Group")
    window.open("right/model.py")
    expect(window.status).to_have_text(re.compile(r"^\s*qdqlint\s*$"))
    # The model's file stands for the script that imports it, which has never run.
    window.status.click()
    window.choose("Analyze This Script")
    for folder, icon in (("right", "check"), ("left", "warning")):
        window.open(f"{folder}/model.py")
        expect(window.status.locator(f".codicon-{icon}")).to_be_visible()
        for heading in (window.status, window.report_tab, window.report.locator("h1")):
            expect(heading).to_contain_text(f"{folder}/quantize.py")
        expect(window.errors).to_have_count(0)


def test_the_report_applies_its_best_fix(window, write):
    script = write("apply")
    analyze(window, "apply")
    window.page.locator(".editor-actions").get_by_role("button", name="Show Report").click()
    window.report.locator("#answer button.apply").click()
    expect(window.report.locator("#change")).to_be_visible()
    expect(window.status.locator(".codicon-check")).to_be_visible()
    assert script.read_text() != SCRIPT


def test_the_fix_command_shows_its_steps_and_its_whole_result(window, write):
    # Slow enough for the steps to be seen.
    text = SCRIPT.replace("load()", 'load()\n__import__("time").sleep(2)')
    script = write("goal", text)
    analyze(window, "goal")
    window.click_lens("Fix…", until=window.choices.first)
    window.choose("Best model up to a size")
    window.answer("large")
    expect(window.page.locator(".quick-input-message")).to_contain_text("Enter a size")
    window.answer("+10%")
    expect(window.message(re.compile(r"Fixing goal/quantize.py: \w"))).to_contain_text("Cancel")

    result = window.message("Measured: output")
    is_whole = "text => text.scrollWidth <= text.clientWidth && getComputedStyle(text).whiteSpace != 'nowrap'"
    assert result.locator(".notification-list-item-message").evaluate(is_whole)
    assert script.read_text() == text
    result.get_by_role("button", name="Save and Analyze").click()
    expect(window.status.locator(".codicon-check")).to_be_visible()
    assert script.read_text() != text


def test_the_quick_fixes_wait_for_no_trial_and_a_chosen_one_can_be_cancelled(window, write):
    stuck = 'load()\nwhile "FqnToConfig" in dir():\n    __import__("time").sleep(1)'
    write("slow", SCRIPT.replace("load()", stuck))
    analyze(window, "slow")
    window.open("slow/model.py")
    # The trial of this fix never ends.
    window.click(window.quick_fix(window.warnings, "Keep hidden in float (estimate"))
    window.message("Measuring: Keep hidden").get_by_role("button", name="Cancel").click()
    expect(window.message("cancelled, so nothing was changed")).to_be_visible()
    # The cursor on the warning has asked for more trials.
    window.command("View: Close All Editor Groups")
    window.command("qdqlint: Cancel the Run")


def test_an_error_stays_for_as_long_as_it_may_hold(window, write, home):
    write("errors", SCRIPT.replace("load()", "lod()").replace('"done"', "1 / 0"))
    window.open("errors/quantize.py")
    window.command("qdqlint: Show Report")
    expect(window.message("has no results yet")).to_be_visible()
    window.click_lens("Analyze with qdqlint", until=window.errors)
    window.hover(window.errors, "NameError")

    window.replace_line(5, "model = load()")
    window.save()
    expect(window.errors).to_have_count(0)
    expect(window.status).to_contain_text("run due")
    window.click_lens("due", until=window.errors)
    window.hover(window.errors, "ZeroDivisionError")

    # A run on save ends before the line of this error.
    window.replace_line(6, "quantize_(model, Int8WeightOnlyConfig())")
    window.save()
    expect(window.lens("since the last run")).to_be_visible()
    window.hover(window.errors, "ZeroDivisionError")

    window.command("qdqlint: Show Model Outline")
    expect(window.message("outline")).to_be_visible()
    log = "".join(each.read_text() for each in home.glob("data/logs/**/*qdqlint.log"))
    assert "Starting the server" in log
    assert not re.search(r"pygls|\[Error", log)


def test_a_librarys_layer_opens_in_the_outline_and_has_its_fixes_there(window, write):
    script = write("library", model=TIMM_MODEL)
    analyze(window, "library")
    window.command("qdqlint: Show Model Outline")
    expect_at(window, "Mlp.qdqlint", 7)
    expect(window.line("(fc2): Linear(")).to_contain_text(re.compile(r"bias=True,\s…\).*int8.*\d\sdB"))
    window.command("qdqlint: Show Report")
    for layer, line in (("fc1", 3), ("fc2", 7)):
        window.report.locator(f'tr[data-layer="{layer}"]').click()
        expect_at(window, "Mlp.qdqlint", line)

    window.hover(window.warnings, "Quick Fix").get_by_text("Quick Fix…").click()
    expect(window.choices.first).to_contain_text(re.compile(r"Use .*output \d+\.\d → \d"))
    window.page.keyboard.press("Escape")
    window.click(window.warnings)
    window.page.keyboard.press("Control+.")
    window.choose("Keep fc2 in float")
    expect(window.tab).to_contain_text("quantize.py")
    window.save()
    assert '"fc2": None' in script.read_text()


def test_the_report_keeps_its_view_and_its_lines_through_edits_a_reload_and_a_failure(window, write):
    write("view")
    analyze(window, "view")
    window.click_lens("Report", until=window.report_tab)
    report, rows = window.report, window.report.locator("tr[data-layer]")
    expect(rows).to_have_count(3)

    window.command("View: Focus First Editor Group")
    window.open("view/model.py")
    window.replace_line(3, "# one\n# two\n")
    report.locator('tr[data-layer="head"]').click()
    expect_at(window, "model.py", 12)

    report.locator("#filter").fill("h")
    report.locator("#layers th button", has_text="Layer").click()
    section, top = report.locator("#impact-section"), "it => it.getBoundingClientRect().top"
    section.evaluate("it => it.scrollIntoView()")
    scrolled_to = section.evaluate(top)
    assert report.locator("html").evaluate("() => scrollY") > 0

    def expect_the_same_view():
        expect(report.locator("#filter")).to_have_value("h")
        expect(rows).to_have_text([re.compile("head"), re.compile("hidden")])
        assert abs(section.evaluate(top) - scrolled_to) < 2

    expect_the_same_view()
    window.command("View: Focus First Editor Group")
    window.replace_line(22, "    net.hidden.weight.data[5, 0] = 12")
    window.save()
    expect(report.locator("#change")).to_be_visible()
    expect_the_same_view()
    window.reload()
    expect(window.report_tab).to_contain_text("view/quantize.py")
    expect_the_same_view()

    # This run also shows that the interpreter of the User settings has survived the reload.
    window.command("View: Focus First Editor Group")
    window.replace_line(22, "    net.hiden.weight.data[5, 0] = 9")
    window.save()
    failure = report.locator("#failure")
    expect(failure).to_contain_text("hiden")
    assert failure.bounding_box()["y"] < report.locator("#verdict").bounding_box()["y"]


def test_the_age_in_a_lens_moves_on(window, write):
    write("age")
    analyze(window, "age")
    expect(window.lens("just now")).to_be_visible()
    expect(window.lens("1 minute ago")).to_be_visible()
