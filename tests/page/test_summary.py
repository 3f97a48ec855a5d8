"""The head of the page, and the impact by kind of op, in a real browser."""

from dataclasses import replace

import pytest

from qdqlint.report import Error, Output
from qdqlint.report.history import Change, History, Step
from qdqlint.report.inventory import FloatOp, Inventory
from tests.page.reports import LAYERS, html, run

pytestmark = pytest.mark.editors


def test_a_language_models_page_names_its_loss_and_sums_it_up_by_op(show):
    inventory = Inventory(8192, float_ops=(FloatOp("hardswish", 2),))
    output = Output(Error(25.0), kl_divergence=0.25, loss="kl")
    page = show(html(replace(run(LAYERS, inventory=inventory), output=output)))
    assert page.locator("#headline li").all_text_contents()[-2:] == ["6.0 KB packed", "8.0 KB saved"]
    assert "in float between quantized layers: hardswish ×2" in page.text_content("#breakdown")
    assert page.text_content("#loss") == "KL divergence"
    assert page.locator("#impact-by-op :is(.name, .figure)").all_text_contents() == [
        "conv2d ×2",
        "92%",
        "linear ×1",
        "8.0%",
    ]
    assert page.locator("#candidates tbody tr").first.locator("td").all_text_contents()[3] == "0.25"


def test_an_output_of_nan_is_coloured_as_an_error(show):
    def colour(output):
        page = show(html(replace(run(LAYERS), output=output)))
        return page.locator("#headline li").first.evaluate("item => getComputedStyle(item).color")

    assert len({colour(Output(Error(-140.0))), colour(Output()), colour(Output(Error(30.0)))}) == 3


def test_the_step_that_changed_the_model_is_in_a_table(show):
    steps = (Step("fuse", "fuse_modules", outcome="changed", sqnr_db=2.4),)
    page = show(html(run(LAYERS, history=History(True, steps, Change(0, 2.4, layer="relu")))))
    cells = page.locator("#steps tbody tr").nth(1).locator("td").all_text_contents()
    assert cells == ["fuse_modules", "–", "changed at relu", "2.4 dB", "–"]
    assert page.locator("#steps").bounding_box()["y"] < page.locator("#impact").bounding_box()["y"]
    assert show(html(run(LAYERS))).is_hidden("#steps-section")
