"""The real server under a real client, from the first lens to a fix that holds."""

import os
import re
import subprocess
import sys

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from tests.editor import Editor
from tests.project import printed_sqnr

LIST_PER_CHANNEL_LAYERS = """
for node in quantized.graph.nodes:
    if node.target is torch.ops.aten.conv2d.default:
        print("weight of", list(node.meta["nn_module_stack"].values())[-1][0], node.args[1].target)
"""


async def analyze_fix_and_save(project, editor):
    """From the first lens to a fix that clears the diagnostic. Returns the SQNR that its title promised."""
    project.copy("weight_range")
    editor.open("quantize.py")
    (lens,) = await editor.lenses("quantize.py")
    assert "convert_pt2e(" in editor.texts["quantize.py"].split("\n")[lens.range.start.line]
    assert not editor.progress("begin"), "opening a file must not run it"

    await editor.command(lens.command.command, *lens.command.arguments)
    (diagnostic,) = await editor.until(lambda: editor.diagnostics("model.py"))
    assert (diagnostic.code, diagnostic.source) == ("low-sqnr", "qdqlint")
    assert diagnostic.range == types.Range(types.Position(7, 8), types.Position(7, 19))
    assert "blocks.1.expand" in diagnostic.message

    editor.open("model.py")
    actions = await editor.actions("model.py", diagnostic.range)
    for line in (7, 11):  # The definition, and the call.
        hover = await editor.hover("model.py", line)
        assert all(f"| blocks.{index}.expand " in hover for index in range(3))
        assert "zero point" in hover
        assert "**int8 per-channel** ★" in hover

    action = actions[0]
    promise = re.fullmatch(
        r"Use per-channel weights for all layers \(output 16\.1 → ([\d.]+) dB, \+0\.\d KB\)",
        action.title,
    )
    assert promise, [each.title for each in actions]
    assert action.is_preferred
    assert actions[1].title.startswith("Use per-channel weights for blocks.1.expand (output ")
    for call in ("set_global(", "convert_pt2e("):
        line = next(n for n, text in enumerate(editor.texts["quantize.py"].split("\n")) if call in text)
        here = types.Range(types.Position(line, 0), types.Position(line, 0))
        assert [each.title for each in await editor.actions("quantize.py", here)] == [action.title]
        assert f"**Best fix**: {action.title}" in await editor.hover("quantize.py", line)

    editor.apply(action.edit)
    await editor.until(lambda: "stale" in editor.diagnostics("model.py")[0].message)
    editor.save("quantize.py")
    await editor.until(lambda: not editor.diagnostics("model.py"))
    return float(promise[1])


async def test_a_fix_from_the_real_worker_keeps_its_promise_under_plain_python(project, editor):
    promised_db = await analyze_fix_and_save(project, editor)
    project.write("inspected.py", editor.texts["quantize.py"] + LIST_PER_CHANNEL_LAYERS)
    plain = subprocess.run([sys.executable, "inspected.py"], cwd=project.root, capture_output=True, text=True)
    assert printed_sqnr(plain.stdout) == pytest.approx(promised_db, abs=0.1)
    assert printed_sqnr(plain.stdout) > 25
    weights = dict(re.findall(r"weight of (\S+) (\S+)", plain.stdout))
    assert len(weights) == 8
    assert all("dequantize_per_channel" in kind for kind in weights.values())


@pytest.mark.recorded
async def test_the_fix_command_goes_on_from_a_quick_fix(project, editor):
    await analyze_fix_and_save(project, editor)
    await editor.command("qdqlint.fix", editor.uri("quantize.py"), None, None, {"targetSqnr": 32})
    await editor.until(lambda: editor.applied)
    assert "Measured: output 30." in (await editor.until(lambda: editor.client.messages))[-1].message


@pytest.mark.recorded
async def test_cached_results_show_on_opening_and_follow_their_lines(project, editor):
    project.copy("misspelled_rule").analyze()
    editor.open("quantize.py")
    (unused,) = await editor.until(lambda: editor.diagnostics("quantize.py", "unused-override"))
    assert not editor.progress("begin")

    line = unused.range.start.line
    text = editor.texts["quantize.py"].replace(
        'quantizer.set_module_name("cla', '"🙂"; quantizer.set_module_name("cla'
    )
    editor.type("quantize.py", "# A comment.\n\n" + text)
    await editor.until(lambda: editor.diagnostics("quantize.py", "unused-override")[0] != unused)
    (moved,) = editor.diagnostics("quantize.py", "unused-override")
    assert moved.range.start == types.Position(line + 2, unused.range.start.character + 6)

    (rename,) = await editor.actions("quantize.py", moved.range)
    editor.apply(rename.edit)
    assert '"🙂"; quantizer.set_module_name("classifier", int8)' in editor.texts["quantize.py"]

    silenced = editor.texts["quantize.py"].replace("# expect: missing", "# qdqlint: ignore[missing-qconfig] ")
    editor.type("quantize.py", silenced)
    await editor.until(lambda: not editor.diagnostics("quantize.py", "missing-qconfig"))


@pytest.mark.no_torch
async def test_the_server_outlives_scripts_that_fail_or_are_cancelled(project, editor):
    project.write("raises.py", "def main():\n    raise ValueError('no data')\n\nmain()\n")
    project.write("idle.py", "print('nothing to quantize')\n")
    project.write("endless.py", "import time\nprint('started')\ntime.sleep(600)\n")

    await editor.command("qdqlint.analyze", editor.uri("endless.py"))
    await editor.until(lambda: any("started" in each.message for each in editor.client.log_messages))
    ((token, _),) = editor.progress("begin")
    editor.client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(token))
    await editor.until(lambda: editor.progress("end"))
    assert not editor.diagnostics("endless.py")

    for name, line, words in (("raises.py", 1, "ValueError: no data"), ("idle.py", 0, "qdqlint.compare")):
        await editor.command("qdqlint.analyze", editor.uri(name))
        (error,) = await editor.until(lambda name=name: editor.diagnostics(name))
        assert (error.code, error.range.start.line) == ("script-error", line)
        assert words in error.message

    with pytest.raises(JsonRpcInvalidParams, match="URI of a saved script"):
        await editor.command("qdqlint.analyze", editor.uri("missing.py"))


@pytest.mark.no_torch
@pytest.mark.parametrize("ending", ["closes its pipe", "kills it"])
async def test_no_script_outlives_the_server(project, ending):
    project.write("endless.py", "import os, time\nprint('pid', os.getpid())\ntime.sleep(600)\n")
    editor = await Editor(project.root).start(project.cache.folder)
    await editor.command("qdqlint.analyze", editor.uri("endless.py"))
    (pid,) = await editor.until(lambda: re.findall(r"pid (\d+)", str(editor.client.log_messages)))

    server = editor.server
    server.stdin.close() if ending == "closes its pipe" else server.kill()
    await editor.until(lambda: server.returncode is not None and not os.path.exists(f"/proc/{pid}"))
    await editor.client.stop()


@pytest.mark.no_torch
async def test_a_profile_gives_arguments_environment_and_directory(project):
    project.write("data/marker", "")
    project.write(
        "run.py", "import os, sys\nsys.exit(f'{sys.argv[1:]} {os.getenv(\"SIZE\")} {os.listdir()}')\n"
    )
    project.write(
        "pyproject.toml",
        """
        [tool.qdqlint.profiles.small]
        script = "run.py"
        args = ["--small"]
        env = { SIZE = "1" }
        cwd = "data"
        [tool.qdqlint.profiles.large]
        args = ["--large"]
        cwd = "data"
        """,
    )
    editor = await Editor(project.root).start(project.cache.folder)
    try:
        for profile, said in (((), "['--small'] 1 ['marker']"), (("large",), "['--large'] None ['marker']")):
            await editor.command("qdqlint.analyze", editor.uri("run.py"), *profile)
            await editor.until(
                lambda said=said: any(said in each.message for each in editor.diagnostics("run.py"))
            )
    finally:
        await editor.stop()
