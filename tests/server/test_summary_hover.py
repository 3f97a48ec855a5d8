"""The hover of a convert call."""

import pytest


@pytest.mark.recorded
async def test_the_convert_call_has_the_summary_and_the_error_by_op(project, editor):
    project.copy("decoy").analyze()
    editor.open("quantize.py")
    lines = editor.texts["quantize.py"].split("\n")
    hover = await editor.hover(
        "quantize.py", next(i for i, text in enumerate(lines) if "convert_pt2e(" in text)
    )
    assert "output 17.5 dB" in hover
    assert "KB packed" in hover
    assert "Output error by op: linear" in hover
