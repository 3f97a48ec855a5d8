"""The page in a real browser."""

import dataclasses
from dataclasses import replace

import pytest

from qdqlint.page.render import render
from qdqlint.report import Candidate, Error, Failure, Location, Lowering, Module, Output, Report
from qdqlint.report.history import Change, History, Step
from qdqlint.report.lowering import Stage
from qdqlint.session.diagnostics.outline import outlines_of
from qdqlint.session.search_record import SearchRecord, SearchStep
from tests.page.browser import chosen, names, of_chart, plotted, position_in, settle
from tests.page.reports import LAYERS, SCRIPT, TEXT, WEIGHT, html, layer, run, subject, transformer, view_of

pytestmark = pytest.mark.editors


def position_in_profile(page, index, decibels):
    return position_in(page, "#profile", index, decibels)


def test_the_page_opens_on_the_worst_layer_with_its_cause_tensor_and_candidates(show):
    page = show(html(run(LAYERS)))
    assert chosen(page) == "blocks.10.expand"
    assert "filter 1 of the weight is 60× the median" in page.text_content("#findings")
    assert page.locator("#impact .name").all_text_contents() == ["blocks.10.expand", "head", "stem"]
    profile = plotted(page, "#profile")
    assert profile["Local"] == [[0, 40], [1, 15.9], [3, 33]]
    assert profile["Propagated"] == [[0, 37], [1, 12.9], [3, 30]]

    assert list(plotted(page, "#histogram").values()) == [[[-2.5, 1], [0.5, 500], [3.5, None], [6.5, 2]]]
    (channels,) = plotted(page, "#channels").values()
    assert channels == [pytest.approx(pair, abs=1e-3) for pair in ([-0.1, 0.1], [-4, 8], [-0.2, 0.1])]
    assert "int8 covers -6.4 to 6.35" in page.text_content("#layer")
    cells = page.locator("#candidates tbody tr:last-child td")
    assert cells.all_text_contents() == ["int8 per-channel", "39.0 dB", "31.2 dB", "3.0 KB"]

    page.click(".tabs button:has-text('output')")
    assert "not all finite" in page.text_content("#layer")
    assert page.is_hidden("#stale")
    assert page.is_hidden("#runs")
    assert page.is_hidden("#blocks-section")


def test_sorting_and_filtering(show):
    page = show(html(run(LAYERS)))
    page.click("#layers th button:text-is('Local')")
    assert names(page) == ["blocks.10.expand", "head", "stem", "blocks.2.norm"]
    page.click("#layers th button:text-is('Local')")
    assert names(page) == ["stem", "head", "blocks.10.expand", "blocks.2.norm"]
    page.click("#layers th button:text-is('Layer')")
    assert names(page) == ["blocks.2.norm", "blocks.10.expand", "head", "stem"]
    page.fill("#filter", "BLOCKS conv")
    assert (names(page), page.text_content("#count")) == (["blocks.10.expand"], "1 of 4")
    page.fill("#filter", "(")
    assert names(page) == []
    page.fill("#filter", "")
    page.check("#only-flagged")
    assert names(page) == ["blocks.10.expand"]


def test_in_the_editor_a_click_opens_the_line_where_it_is_now(show):
    page = show(html(run(LAYERS), text=f"# Two new\n# lines.\n{TEXT}"), in_editor=True)
    page.click("[data-layer=head]")
    assert chosen(page) == "head"
    page.press("#scroller", "Home")
    assert chosen(page) == "stem"
    assert page.evaluate("posted") == [{"type": "open", "path": SCRIPT, "line": 5, "run": 0, "layer": "head"}]
    page.reload()
    assert chosen(page) == "stem"
    page.mouse.click(*position_in_profile(page, 1, 15.9))
    page.wait_for_selector("#layer h2:has-text('blocks.10.expand')")
    page.click("#findings .link")
    expand = {"type": "open", "path": SCRIPT, "line": 4, "run": 0, "layer": "blocks.10.expand"}
    assert page.evaluate("posted") == [expand, expand]


def test_other_links_carry_the_line_that_ran_and_a_librarys_layer_leads_to_the_outline(show, tmp_path):
    built = replace(LAYERS[1], library_definition=Location("/timm/resnet.py", 7))
    tree = (Module("", "Net()", from_library=True),)
    history = History(True, (Step("fuse", "fuse_modules", Location(SCRIPT, 3)),), Change(0, 2.4))
    shown = subject(run([built], tree=tree, history=history))
    view = view_of(shown.view.report, f"# New.\n{TEXT}", outlines_of(shown.view.report, tmp_path))
    page = show(render(replace(shown, view=view)), in_editor=True)
    page.click("#findings .link:text-is('quantize.py:4')")
    page.click("#layer .link:text-is('Outline')")
    to_line, to_layer = page.evaluate("posted")
    assert to_line == {"type": "open", "path": SCRIPT, "line": 4, "ran": {"path": SCRIPT, "line": 3}}
    assert (to_layer["run"], to_layer["layer"]) == (0, "blocks.10.expand")


def test_the_users_text_stays_text(show):
    odd = "</script><!--<script><img src=x onerror=alert(1)> $data ${x} &amp; \"'\u2028"
    evidence = (dataclasses.replace(WEIGHT, producer=odd),)
    layers = [
        layer(odd, 5.0, 0.9, op=odd, evidence=evidence, candidates=(Candidate(odd, odd, 30.0),)),
        layer("__proto__", 30.0, 0.1),
        layer("half \udc80 a character", float("nan"), float("nan")),
    ]
    search = SearchRecord(0, odd, (SearchStep("", 1, 16.1), SearchStep(odd, 2, 30.0, True, True)))
    page = show(html(run(layers, odd, notes=(odd,)), stale=odd, searches=(search,)))
    assert page.locator("img").count() == 0
    assert page.locator("[data-layer]").count() == 3
    for part in (
        "#findings",
        "#impact",
        "#layers",
        "#candidates",
        "#search",
        "#notes",
        "#stale",
        "#layer h2",
    ):
        assert odd in page.text_content(part)


def test_five_thousand_layers(show):
    layers = [layer(f"blocks.{index}", 15.0 + index % 30, (index + 1) / 12_502_500) for index in range(5000)]
    page = show(html(run(layers)))
    assert 0 < len(names(page)) < 200
    assert len(plotted(page, "#profile")["Local"]) == 5000
    page.locator("#scroller").evaluate("box => box.scrollTop = box.scrollHeight")
    page.click("[data-layer='blocks.4999']")
    assert chosen(page) == "blocks.4999"
    page.fill("#filter", "blocks.250")
    assert names(page) == ["blocks.250", *(f"blocks.250{digit}" for digit in range(10))]

    page.mouse.move(*position_in_profile(page, 1000, 30))
    page.mouse.down()
    page.mouse.move(*position_in_profile(page, 1500, 30))
    page.mouse.up()
    shown = of_chart(page, "#profile", "[chart.scales.x.min, chart.scales.x.max]")
    assert shown == pytest.approx([1000, 1500], abs=20)
    page.click("#reset-zoom")
    assert of_chart(page, "#profile", "chart.scales.x.max") > 4999


def test_each_run_has_its_own_layers_findings_and_search(show):
    points = (
        SearchStep("", 4096, 16.1),
        SearchStep("Worse", 8192, 15.0),
        SearchStep("Better", 6144, 30.0, True, True),
    )
    healthy = run([layer("encoder", 45.0, 1.0)], "Encoder")
    page = show(html(healthy, run(LAYERS), searches=(SearchRecord(1, "Net", points, 25.0, results_at=1.0),)))
    assert chosen(page) == "blocks.10.expand"
    assert plotted(page, "#curve")["Tried by the last search"] == [[4, 16.1], [8, 15], [6, 30]]
    assert page.text_content("#search strong") == "Better (chosen)"
    assert "an earlier run" in page.text_content("#search")
    page.select_option("#runs", index=0)
    assert (names(page), page.text_content("#findings")) == (["encoder"], "")
    assert page.is_hidden("#plans-section")


def test_the_search_for_a_language_model_is_plotted_by_its_divergence(show):
    points = (
        SearchStep("", 4096, 16.1, kl_divergence=0.3),
        SearchStep("Worse", 8192, 30.0, kl_divergence=0.1),
        SearchStep("Better", 6144, 15.0, True, True, 0.02),
    )
    model = replace(run(LAYERS), output=Output(Error(16.1), kl_divergence=0.3, loss="kl"))
    page = show(html(model, searches=(SearchRecord(0, "Net", points, None, 1000.0, 0.05),)))
    assert plotted(page, "#curve")["Tried by the last search"] == [[4, 0.3], [8, 0.1], [6, 0.02]]


def test_names_keep_their_room_in_a_narrow_panel(show):
    page = show(html(run(LAYERS)))
    for width in (360, 480, 620, 760, 900, 1120):
        page.set_viewport_size({"width": width, "height": 900})
        settle(page)
        assert page.locator("[data-layer=head] .name").bounding_box()["width"] > 160


def test_a_failed_script_shows_its_error(show):
    page = show(html(failure=Failure("raised", "KeyError: 'x'", Location(SCRIPT, 2))))
    assert "KeyError: 'x'" in page.text_content("#failure")
    assert page.is_hidden("#layers")
    assert page.is_hidden("#verdict-section")


def test_a_failure_stands_above_the_old_results(show):
    broken = TEXT.replace("Linear()", "Linaer()")
    failed = Report(
        SCRIPT, failure=Failure("raised", "NameError", Location(SCRIPT, 3)), sources={SCRIPT: broken}
    )
    shown = replace(subject(run(LAYERS), stale="quantize.py changed"), failure=view_of(failed, broken))
    page = show(render(shown), in_editor=True)
    assert page.text_content("#failure pre") == "head = Linaer()"
    assert "The results below are of another run" in page.text_content("#failure")
    assert page.locator("#failure").bounding_box()["y"] < page.locator("#verdict").bounding_box()["y"]
    page.evaluate("scrollTo(0, 600)")
    page.click("#stale button:text-is('the last run failed')")
    assert page.evaluate("scrollY") == 0
    page.click("button.analyze")
    assert page.evaluate("posted") == [{"type": "analyze"}]


def test_the_map_of_blocks(show):
    page = show(html(run(transformer())), in_editor=True)
    assert page.locator("#blocks tbody th").all_text_contents()[-1] == "mlp.down_proj"
    assert page.locator("#blocks td.figure").all_text_contents() == ["10%", "10%", "80%"]
    strengths = page.locator("#blocks button").evaluate_all(
        "cells => cells.map(cell => parseFloat(cell.style.getPropertyValue('--strength')))"
    )
    assert (len(strengths), strengths[-1], strengths[0]) == (36, 100, min(strengths))
    page.focus("#block-measures button:last-child")
    for key in ("Enter", "Tab", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.locator("#blocks td.figure").all_text_contents() == ["33.0 dB", "33.0 dB", "26.0 dB"]
    assert chosen(page) == page.evaluate("posted[0].layer") == "model.layers.2.self_attn.o_proj"


def test_the_editors_theme_wins_over_the_systems(show):
    page = show(html(run(LAYERS)))

    def is_dark():
        settle(page)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        labels = page.evaluate("Chart.defaults.color")
        red, label_red = (int(each.split("(")[1].split(",")[0]) for each in (background, labels))
        assert abs(red - label_red) > 100
        return red < 128

    assert not is_dark()
    page.evaluate("document.body.className = 'vscode-dark'")
    assert is_dark()
    page.emulate_media(color_scheme="dark")
    page.evaluate("document.body.className = 'vscode-light'")
    assert not is_dark()
    page.evaluate("document.body.className = ''")
    assert is_dark()


def test_a_lowering_is_shown_even_where_nothing_was_quantized(show):
    stages = (Stage("edge", operators={"<b>custom.op": 3}), Stage("serialized", not_run="No simulator."))
    page = show(html(lowerings=(Lowering(None, model="Net", backend="TOSA", stages=stages),)))
    assert page.text_content("#lowerings h3") == "Net on TOSA"
    assert "serialized not run: No simulator." in page.inner_text("#lowerings")
    assert page.locator("#lowerings details").last.locator("td").all_inner_texts() == ["<b>custom.op", "3"]
    assert show(html(run(LAYERS))).is_hidden("#lowerings-section")
