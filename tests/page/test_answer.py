"""From the verdict to a fix, and before and after it, on recorded runs in a real browser."""

import subprocess

import pytest

from tests.page.browser import plotted, position_in
from tests.page.reports import data_of

pytestmark = [pytest.mark.editors, pytest.mark.recorded]


def test_a_saved_page_leads_to_the_fix_and_the_next_one_compares(project, report, show):
    project.copy("weight_range")
    page = show(report("--verify-fixes"))
    assert page.text_content("#verdict h2") == "Quantization hurts blocks.1.expand"
    assert page.text_content("#answer .effect").startswith("Measuredoutput 16.1 → ")
    assert page.text_content("#answer .added mark") == "is_per_channel=True"
    assert page.is_hidden("#change")
    promised = page.text_content("#answer .effect").split("→ ")[1].split(",")[0]

    def copied(button):
        page.click(f"#answer button:text-is('{button}')")
        page.wait_for_selector("#answer button:focus:text-is('Copied')")
        return page.evaluate("navigator.clipboard.readText()")

    assert copied("Copy command").startswith("qdqlint fix quantize.py")
    subprocess.run(["sh"], input=copied("Copy patch"), text=True, check=True)
    model = project.root / "model.py"
    model.write_text(f"# A comment changes nothing but the lines.\n{model.read_text()}")

    page = show(report())
    assert page.text_content("#verdict h2") == "No problem found"
    assert page.is_hidden("#best-fix")
    pairs = page.locator("#change .pair").all_text_contents()
    assert (pairs[0], pairs[-1]) == (f"16.1 dB → {promised}", "1 → 0")
    assert page.locator("#change .diff").count() == 1
    assert page.text_content("#change .added mark") == "is_per_channel=True"
    assert min(y for _, y in plotted(page, "#profile")["Local, before the edit"]) < 20


def test_a_plan_is_chosen_by_a_click_or_a_key_and_applied(project, report, show):
    project.copy("weight_range")
    plans = data_of(html := report("--verify-fixes"))["runs"][0]["plans"]
    page = show(html, in_editor=True)

    def applied(box):
        page.click(f"{box} button.apply")
        message = page.evaluate("posted.pop()")
        (plan,) = (each for each in plans if message == {"type": "apply", "run": 0, "plan": each["id"]})
        assert page.text_content(f"{box} .plan h2") == plan["title"]
        assert page.text_content(f"{box} .badge") == ("Measured" if plan["isMeasured"] else "Estimated")
        added = [text for sign, _, text in plan["diffs"][0]["lines"] if sign == "+"]
        assert page.locator(f"{box} .added .text").all_text_contents()[: len(added)] == added
        return plan

    assert applied("#answer")["isBest"]
    page.mouse.click(*position_in(page, "#curve", *plotted(page, "#curve")["Estimated"][0]))
    smallest = applied("#plan")
    assert smallest is next(plan for plan in plans if not plan["isMeasured"])
    page.press("#plans :checked", "ArrowDown")
    page.reload()
    assert applied("#plan") is plans[plans.index(smallest) + 1]
