"""Hints and lenses, which have room for only a few figures, must not contradict a warning."""

import dataclasses
import time

import pytest
from lsprotocol import types
from pytest_lsp import client_capabilities

from qdqlint.rules.wording import age, seconds_until_next_age
from tests.editor import Editor
from tests.server.test_commands import analyze
from tests.server.test_failures import GOOD, save
from tests.server.test_features import hints, titles
from tests.server.test_hover import line_with

LOST = "channels 4–9 of the output"


async def labels(editor, text):
    """The hint and the lenses of a line."""
    line = line_with(editor, text)
    hint = (await hints(editor, "quantize.py")).get(line)
    return (
        [hint.label] if hint else [title for at, title in await titles(editor, "quantize.py") if at == line]
    )


async def fixes(editor, text):
    place = types.Position(line_with(editor, text), 0)
    return [each.title for each in await editor.actions("quantize.py", types.Range(place, place))]


@pytest.mark.recorded
async def test_a_wiped_out_part_shows_wherever_the_total_looks_healthy(project, editor):
    project.copy("boxes_and_scores").analyze()
    editor.open("quantize.py")
    assert await labels(editor, "torch.cat([boxes") == [f"cat: int8 · ⚠ wipes out {LOST}"]
    assert await labels(editor, "self.scores = ") == [f"int8 per-channel · ⚠ cat wipes out {LOST}"]
    assert await labels(editor, "class Head") == [f"worst layer: cat (⚠ wipes out {LOST})"]
    summary = (await labels(editor, "convert_pt2e("))[0]
    assert summary.startswith(f"output 49.0 dB (wiped out: {LOST}) · ⚠")
    assert "saved" not in summary  # It would push the buttons out of the window.
    assert "KB saved" in await editor.hover("quantize.py", line_with(editor, "convert_pt2e("))

    hover = await editor.hover("quantize.py", line_with(editor, "torch.cat([boxes"))
    assert f"**Best fix**: Keep cat in float (estimate: may restore {LOST}, +0.0 KB)" in hover
    assert (hover.count("★"), "**float** ★" in hover) == (1, True)
    for line in ("torch.cat([boxes", "self.scores = "):
        (title,) = await fixes(editor, line)
        assert title.startswith("Keep cat in float (output 49.0 → 49.1 dB")
        assert f"restores {LOST}" in title


@pytest.mark.recorded
async def test_a_layer_that_a_typo_leaves_in_float_is_marked_and_has_the_fix(project, editor):
    project.write("pyproject.toml", "[tool.qdqlint]\nrun-on-save = 'never'\n")
    project.copy("misspelled_rule").analyze()
    editor.open("quantize.py")
    assert await labels(editor, "self.classifier = ") == ["float · ⚠ missing-qconfig"]
    assert await labels(editor, "class Net") == ["worst layer: classifier (⚠ missing-qconfig)"]
    assert (await labels(editor, "convert_pt2e("))[0].startswith("output 37.7 dB · ⚠ missing-qconfig · ")
    for line in ("self.classifier = ", '"clasifier"'):
        assert await fixes(editor, line) == ['Change "clasifier" to "classifier"']

    ignored = editor.texts["quantize.py"].replace("# expect: ", "# qdqlint: ignore ")
    editor.type("quantize.py", ignored)
    assert await labels(editor, "self.classifier = ") == ["float"]
    assert (await labels(editor, "class Net"))[0].startswith("worst layer: encoder (38.3 dB")
    assert "⚠" not in (await labels(editor, "convert_pt2e("))[0]


@pytest.mark.recorded
async def test_a_mistake_in_the_whole_model_shows_beside_every_figure(project, editor):
    project.copy("uncalibrated").analyze()
    editor.open("quantize.py")
    for line in ("nn.Sequential(", "convert_pt2e("):
        assert " · ⚠ bad-calibration" in (await labels(editor, line))[0]


@pytest.mark.no_torch
async def test_the_lens_says_that_a_run_is_due_once_a_failure_may_be_mended(project, editor):
    project.write("run.py", GOOD.replace("size = 1", "size = 1 / 0"))
    editor.open("run.py")
    await analyze(editor, "run.py")
    await save(editor, GOOD, is_run=False)
    (lens,) = await editor.lenses("run.py")
    assert (lens.command.title.endswith("a run is due"), lens.command.command) == (True, "qdqlint.analyze")
    await analyze(editor, "run.py")
    assert not any("due" in title for _, title in await titles(editor, "run.py"))


@pytest.mark.parametrize("seconds", [-5, 0, 59.5, 60, 3599, 3600, 86399, 200_000])
def test_when_an_age_next_reads_differently(seconds):
    then = seconds + seconds_until_next_age(seconds)
    assert age(seconds) == age(then - 0.01) != age(then)


@pytest.mark.recorded
async def test_the_age_of_a_lens_moves_on(project):
    session = project.copy("misspelled_rule").analyze()
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.code_lens = types.CodeLensWorkspaceClientCapabilities(refresh_support=True)
    editor = await Editor(project.root).start(project.cache.folder, None, project.program, capabilities)
    almost = time.time() - 10 * 60 + 1
    project.cache.store(session.target, (), dataclasses.replace(session.record, created_at=almost))
    editor.open("quantize.py")

    before = (await labels(editor, "convert_pt2e("))[0]
    await editor.until(lambda: editor.lens_refreshes)
    after = (await labels(editor, "convert_pt2e("))[0]
    await editor.stop()
    minutes = [int(title.split()[-3]) for title in (before, after)]
    assert minutes[1] > minutes[0]
