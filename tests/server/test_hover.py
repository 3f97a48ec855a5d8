"""What a hover says first, and in which format."""

import re

import pytest
from lsprotocol import types
from pytest_lsp import client_capabilities

from qdqlint import rules
from qdqlint.rules import low_sqnr, script_error
from tests.editor import Editor

pytestmark = pytest.mark.recorded

MARKDOWN, PLAIN = types.MarkupKind.Markdown, types.MarkupKind.PlainText
EXPAND, CALL, BLOCK, STEM = 7, 11, 4, 17
"""Lines of the model in `weight_range`."""


def leads(hover):
    """The bold words that its paragraphs start with, as far as its first table."""
    return re.findall(r"^\*\*(.*?)\*\*", hover.partition("\n|")[0], re.MULTILINE)


def line_with(editor, text, name="quantize.py"):
    return next(n for n, each in enumerate(editor.texts[name].split("\n")) if text in each)


async def started(project, capabilities):
    editor = await Editor(project.root).start(project.cache.folder, None, project.program, capabilities)
    editor.open("model.py")
    return editor


async def test_every_hover_leads_with_the_verdict_the_cause_and_the_fix(project, editor):
    project.copy("weight_range").analyze()
    editor.open("model.py")
    editor.open("quantize.py")
    elsewhere = ["Warning at model.py:8", "Cause", "Best fix"]

    on_the_warning = await editor.hover("model.py", EXPAND)
    assert leads(on_the_warning) == ["Warning", "Cause", "Best fix"]
    assert "**Best fix**: Use per-channel weights for all layers (estimate: output 16.1 →" in on_the_warning
    assert all(f"{column}: " in on_the_warning for column in ("Local", "Propagated", "Impact", "Output"))
    assert leads(await editor.hover("model.py", CALL)) == elsewhere
    assert leads(await editor.hover("model.py", BLOCK))[1:] == elsewhere
    for call in ("set_global(", "convert_pt2e("):
        assert leads(await editor.hover("quantize.py", line_with(editor, call)))[1:4] == elsewhere

    healthy = await editor.hover("model.py", STEM)
    assert healthy.startswith("**stem**: int8, 37.6 dB, 1% of the output error. It has no warning.")
    assert "| int8 per-channel " in healthy
    assert "★" not in healthy


async def test_a_finding_without_a_fix_says_what_to_do(project, editor):
    project.copy("uncalibrated").analyze()
    editor.open("quantize.py")
    on_a_layer = await editor.hover("quantize.py", line_with(editor, "nn.Sequential("))
    assert leads(on_a_layer) == ["Error at quantize.py:17", "Cause", "What to do", "2"]
    assert "Call the model that `prepare` returned" in on_a_layer
    for code in set(rules.RULES) - {script_error.CODE, low_sqnr.CODE}:  # These two never show theirs.
        assert re.fullmatch(r"\w[^|]{80,}\.", rules.advice(code)), f"{code} has a table or an example there"


async def test_a_client_that_shows_the_diagnostic_does_not_get_it_twice(project):
    project.copy("weight_range").analyze()
    capabilities = client_capabilities("visual-studio-code")
    capabilities.experimental = {"diagnosticsInHover": True}
    editor = await started(project, capabilities)
    beside = types.HoverParams(editor.document("model.py"), types.Position(EXPAND, 30))
    off_the_squiggle = (await editor.client.text_document_hover_async(beside)).contents.value
    on_the_squiggle = await editor.hover("model.py", EXPAND)
    await editor.stop()
    assert (leads(on_the_squiggle), leads(off_the_squiggle)) == (
        ["Best fix"],
        ["Warning", "Cause", "Best fix"],
    )


@pytest.mark.parametrize("formats", [None, [PLAIN, MARKDOWN]], ids=["unsaid", "preferred"])
async def test_plain_text_for_a_client_that_does_not_prefer_markdown(project, formats):
    project.copy("weight_range").analyze()
    capabilities = client_capabilities("visual-studio-code")
    capabilities.text_document.hover.content_format = formats
    editor = await started(project, capabilities)
    params = types.HoverParams(editor.document("model.py"), types.Position(EXPAND, 10))
    contents = (await editor.client.text_document_hover_async(params)).contents
    await editor.stop()

    assert contents.kind == PLAIN
    assert contents.value.startswith("Warning: blocks.1.expand: 16.5 dB")
    assert not re.search(r"[*|\\]", contents.value)
    header, *rows = next(x for x in contents.value.split("\n\n") if x.startswith("layer ")).split("\n")
    assert [len(row) for row in rows] == [len(header)] * 3
