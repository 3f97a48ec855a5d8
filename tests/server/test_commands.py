"""Which script a command acts on, where its layers are now, and what a bad argument gets."""

import itertools
import shutil

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.uris import to_fs_path

from qdqlint.server.commands import COMMANDS
from tests.editor import Editor
from tests.project import CASES
from tests.scripts.worst import RESULTS
from tests.server.test_features import LIBRARY_MODEL

MODEL = "import logging\n\nlog = logging.getLogger()\n\n\nclass Net:\n    pass\n"
SCRIPT = f"from model import Net\n{RESULTS}"


def begun(editor):
    return [each.title for _, each in editor.progress("begin")]


async def analyze(editor, name):
    before = len(editor.progress("end"))
    await editor.command("qdqlint.analyze", editor.uri(name))
    await editor.until(lambda: len(editor.progress("end")) > before)


@pytest.mark.recorded
async def test_lines_are_found_in_the_text_as_it_is_now(project, editor):
    project.copy("weight_range").analyze()
    script, model = editor.uri("quantize.py"), editor.uri("model.py")
    editor.open("model.py")
    editor.type("model.py", "import os\nimport re\n" + editor.texts["model.py"])
    place = {"path": str(project.root / "model.py"), "line": 8}
    for arguments in ((0, "blocks.1.expand"), (place,)):
        assert await editor.command("qdqlint.locate", script, *arguments) == {"uri": model, "line": 10}
    assert "self.expand = " in editor.texts["model.py"].split("\n")[9]

    editor.type("model.py", "")
    with pytest.raises(
        JsonRpcInvalidParams, match=r"blocks\.1\.expand has no line in your code as it is now"
    ):
        await editor.command("qdqlint.locate", script, 0, "blocks.1.expand")


@pytest.mark.recorded
async def test_a_layer_of_a_library_is_found_in_the_outline(project, editor):
    project.write("quantize.py", LIBRARY_MODEL)
    project.analyze()
    for name in ("fc1", "fc2"):
        place = await editor.command("qdqlint.locate", editor.uri("quantize.py"), 0, name)
        editor.open(path := to_fs_path(place["uri"]))
        assert editor.texts[path].split("\n")[place["line"] - 1].startswith(f"  ({name}): Conv2d")
    assert place["uri"] in editor.status["quantize.py"].files

    restored = await Editor(project.root).start(project.cache.folder, program=project.program)
    restored.open(path)
    await restored.lenses(path)
    await restored.stop()
    assert restored.diagnostics(path, "low-sqnr"), "an outline finds its script without the script being open"


@pytest.mark.recorded
async def test_a_report_runs_nothing_and_the_status_says_when_a_trial_has_changed_it(project, editor):
    project.copy("weight_range").analyze()
    editor.open("model.py")
    before = (await editor.until(lambda: editor.status))["quantize.py"].revision
    report = await editor.command("qdqlint.report", editor.uri("model.py"))
    assert report["script"] == editor.uri("quantize.py")
    assert "quantize.py" in report["title"]
    await editor.lenses("model.py")
    assert (begun(editor), editor.status["quantize.py"].revision) == ([], before)
    await editor.actions("model.py", editor.diagnostics("model.py")[0].range)
    await editor.until(lambda: editor.status["quantize.py"].revision != before)


@pytest.mark.recorded
async def test_every_refusal_is_a_sentence_and_leaves_no_traceback(project, capfd):
    project.copy("weight_range").analyze()
    project.write("never_run.py", "print()")
    editor = await Editor(project.root).start(project.cache.folder, program=project.program)
    script, never_run = editor.uri("quantize.py"), editor.uri("never_run.py")
    no_scripts = [
        (),
        (None,),
        (3,),
        ([],),
        ("",),
        ("untitled:a",),
        (editor.uri("gone.py"),),
        (editor.uri(""),),
    ]
    odd = [True, "no", [1], {"path": 1}, {"path": "\0", "line": 1}, {"path": "a", "line": 2**40}]
    names = set(COMMANDS) - {"qdqlint.cancel"}
    of_results = names - {"qdqlint.analyze", "qdqlint.fix", "qdqlint.reveal"}
    requests = [
        ("qdqlint.unknown",),
        *((name, *each) for name, each in itertools.product(names, no_scripts)),
        *((name, never_run) for name in of_results),
        *((name, script, each) for name, each in itertools.product(names - {"qdqlint.report"}, odd)),
        *(
            (name, script, *x)
            for name in ("qdqlint.locate", "qdqlint.applyPlan")
            for x in ([], [1, "stem"], [0, "x"])
        ),
        *(("qdqlint.outline", script, *each) for each in ([], [0], [-1])),
        ("qdqlint.reveal", script, 2**40),
    ]
    for request in requests:
        with pytest.raises(JsonRpcInvalidParams) as refusal:
            await editor.command(*request)
        assert refusal.value.message.endswith("."), request
        assert refusal.value.data is None, request
    assert (list(editor.status), begun(editor), editor.client.messages) == (["quantize.py"], [], [])
    await editor.stop()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.no_torch
async def test_a_models_file_stands_for_its_script_before_any_run(project, editor):
    asked, answer = [], None

    @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
    def choose(params):
        asked.append([each.title for each in params.actions])
        return answer and types.MessageActionItem(answer)

    project.write("model.py", MODEL)
    with pytest.raises(JsonRpcInvalidParams, match=r"model\.py is not a script, and none was found"):
        await editor.command("qdqlint.analyze", editor.uri("model.py"))

    project.write("int8.py", SCRIPT)
    await editor.command("qdqlint.analyze", editor.uri("model.py"))  # Its text shows no quantization.
    project.write("int4.py", SCRIPT)
    await editor.command("qdqlint.analyze", editor.uri("model.py"))
    assert (asked, begun(editor)) == ([["int8.py"], ["int4.py", "int8.py"]], [])
    answer = "int8.py"
    for _ in range(2):  # The script that has run is preferred.
        await analyze(editor, "model.py")
    assert (len(asked), begun(editor)) == (3, ["Analyzing int8.py"] * 2)
    assert (list(editor.status), editor.diagnostics("model.py")) == (["int8.py"], [])


@pytest.mark.recorded
async def test_the_only_script_that_quantizes_a_model_runs_without_a_question(project, editor):
    project.copy("weight_range").write("train.py", "from model import load\nload().train()")
    await analyze(editor, "model.py")
    assert begun(editor)[0] == "Analyzing quantize.py"
    assert [each.code for each in editor.diagnostics("model.py")] == ["low-sqnr"]


@pytest.mark.recorded
async def test_scripts_of_one_name_are_told_apart_by_their_folders(project, editor):
    for folder in ("a", "b"):
        shutil.copytree(CASES / "weight_range", project.root / "runs" / folder)
        project.analyze(f"runs/{folder}/quantize.py")
        editor.open(f"runs/{folder}/model.py")
    await editor.until(lambda: list(editor.status) == ["a/quantize.py", "b/quantize.py"])
    assert editor.uri("runs/b/model.py") in editor.status["b/quantize.py"].files
    await editor.command("qdqlint.fix", editor.uri("runs/b/model.py"), 25)
    (shown,) = await editor.until(lambda: editor.client.messages)
    assert "Save b/quantize.py to keep it" in shown.message
    assert begun(editor) == ["Fixing b/quantize.py"]
