"""What the page keeps across loads, and how it works on a phone and without a mouse."""

from dataclasses import replace

import pytest

from qdqlint.page.render import render
from tests.page.browser import names, of_chart, settle
from tests.page.reports import html, run, subject, transformer, view_of

pytestmark = pytest.mark.editors


def zoom_of(page):
    return of_chart(page, "#profile", "[chart.scales.x.min, chart.scales.x.max]")


@pytest.mark.parametrize("in_editor", [True, False])
def test_the_view_outlasts_a_new_page_and_each_script_has_its_own(show, in_editor):
    first = subject(run(transformer(100)))
    page = show(render(first), in_editor)

    def view():
        settle(page)
        top = round(page.locator("#table-section").bounding_box()["y"])
        scrolled = page.locator("#scroller").evaluate("box => box.scrollTop")
        return names(page), scrolled, top, zoom_of(page), page.input_value("#filter")

    untouched = view()
    page.click("#zoom-in")
    page.click("#layers th button:text-is('Impact')")
    page.fill("#filter", "attn")
    page.locator("#scroller").evaluate("box => box.scrollTop = 2900")
    page.evaluate("scrollTo(0, 500)")
    left = view()
    assert all(now != then for now, then in zip(left, untouched, strict=True))
    show(render(replace(first, stale="quantize.py changed")))
    assert view() == left

    elsewhere = view_of(replace(first.view.report, script="/other/quantize.py"))
    show(render(replace(first, view=elsewhere)))
    assert (page.text_content("h1"), page.title()) == ("other/quantize.py", "other/quantize.py · qdqlint")
    assert page.input_value("#filter") == ""
    show(render(first))
    assert (page.text_content("h1"), view()) == ("project/quantize.py", left)


def test_a_phone_shows_whole_names_and_figures(show):
    page = show(html(run(transformer(30))))
    page.set_viewport_size({"width": 360, "height": 700})
    settle(page)
    cut_off = "nodes => nodes.filter(x => x.scrollWidth > x.clientWidth).map(x => x.textContent.slice(0, 40))"
    boxes = "html, #scroller, #layers :is(th, td, td div), #blocks > div, aside"
    assert page.locator(boxes).evaluate_all(cut_off) == []
    assert page.locator("#layers td div").evaluate_all(
        "all => all.every(x => x.scrollHeight <= x.clientHeight)"
    )
    assert page.locator("#layers th:visible").all_text_contents() == ["Layer", "Local", "Impact"]


def test_the_keyboard_reaches_the_legend_and_the_zoom(show):
    page = show(html(run(transformer(12))))

    def press(name):
        for _ in range(80):
            page.keyboard.press("Tab")
            if (
                page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")
                == name
            ):
                return page.keyboard.press("Enter")
        pytest.fail(f"the Tab key does not reach {name}")

    press("Propagated")
    shown = "chart.data.datasets.filter((_, index) => chart.isDatasetVisible(index)).map(set => set.label)"
    assert of_chart(page, "#profile", shown) == ["Local"]
    press("Zoom in")
    assert zoom_of(page) == [17.5, 35.5]
    press("Earlier layers")
    assert zoom_of(page) == [8.5, 26.5]
    press("Show all layers")
    assert zoom_of(page) == [-0.5, 35.5]
