"""Edits that the server sends by itself, and what it says of the editor's answer."""

import ast
import asyncio
import re

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcInternalError, JsonRpcInvalidParams
from pytest_lsp import client_capabilities

from tests.editor import Editor
from tests.session.test_choices import best_of, offers_and_choices

pytestmark = pytest.mark.recorded

FLAGGED = types.Range(types.Position(7, 8), types.Position(7, 8))


def best_plan(session):
    return best_of(offers_and_choices(session)[1]).id


async def told_after(editor, *command):
    editor.client.messages.clear()
    await editor.command(*command)
    (shown,) = await editor.until(lambda: editor.client.messages)
    return shown


def fail():
    raise JsonRpcInternalError("the disk is full")


async def test_a_chosen_plan_is_measured_and_applied_once(project, editor):
    project.copy("weight_range").write("pyproject.toml", "[tool.qdqlint]\nrun-on-save = 'never'")
    old_plan, plan, uri = (
        best_plan(project.analyze()),
        best_plan(project.analyze()),
        editor.uri("quantize.py"),
    )
    with pytest.raises(JsonRpcInvalidParams, match="not among those for the last results"):
        await editor.command("qdqlint.applyPlan", uri, 0, old_plan)
    assert not editor.progress("begin")

    clicks = await asyncio.gather(*(editor.command("qdqlint.applyPlan", uri, 0, plan) for _ in range(2)))
    (done,) = (each for each in clicks if each["applied"])
    assert re.match(
        r"Measured: output 16\.1 → 30\.\d dB, \+0\.\d KB\. Applied: Use per-channel", done["message"]
    )
    assert (done["uris"], len(editor.applied)) == ([uri], 1)
    assert editor.texts["quantize.py"].count("is_per_channel=True") == 1
    assert [each.title for _, each in editor.progress("begin")] == [
        "Measuring: Use per-channel weights for all layers"
    ]

    with pytest.raises(JsonRpcInvalidParams, match=r"stale: quantize\.py changed"):
        await editor.command("qdqlint.applyPlan", uri, 0, plan)


async def test_an_editor_that_saves_an_edit_is_not_told_to(project, editor):
    plan, apply = best_plan(project.copy("weight_range").analyze()), editor.apply
    editor.apply = lambda edit: (apply(edit), editor.save("quantize.py"))
    done = await editor.command("qdqlint.applyPlan", editor.uri("quantize.py"), 0, plan)
    assert done["message"].endswith("Applied: Use per-channel weights for all layers.")
    await editor.until(lambda: editor.status["quantize.py"].summary.startswith("output 30."))


async def test_a_quick_fix_that_is_not_measured_yet_measures_itself(project, editor):
    project.copy("weight_range").analyze()
    editor.open("model.py")
    context = types.CodeActionContext([], trigger_kind=types.CodeActionTriggerKind.Automatic)
    params = types.CodeActionParams(editor.document("model.py"), FLAGGED, context)
    action = (await editor.client.text_document_code_action_async(params))[1]
    assert action.title.startswith("Use per-channel weights for blocks.1.expand (estimate: ")
    # lsprotocol's client takes an action with a command for a bare one, and makes that a string.
    command = ast.literal_eval(action.command)
    assert (await editor.command(command["command"], *command["arguments"]))["applied"]
    assert '"blocks.1.expand"' in editor.texts["quantize.py"]


async def test_no_edit_is_claimed_that_the_editor_did_not_make(project, editor):
    plan, uri = best_plan(project.copy("weight_range").analyze()), editor.uri("quantize.py")
    answers = {
        "The editor did not apply the edit: read-only.": lambda: types.ApplyWorkspaceEditResult(
            False, "read-only"
        ),
        "The editor did not apply the edit.": lambda: types.ApplyWorkspaceEditResult(False),
        "The editor did not apply the edit: the disk is full.": fail,
        "The editor stopped partway through the edit.": lambda: types.ApplyWorkspaceEditResult(
            False, None, 1
        ),
    }
    for sentence, editor.refuse_edit in answers.items():
        for command in (("qdqlint.applyPlan", uri, 0, plan), ("qdqlint.fix", uri, 25)):
            shown = await told_after(editor, *command)
            assert shown.type == types.MessageType.Warning
            assert shown.message.startswith(f"qdqlint: {sentence}")
    assert not any("is applied" in each.message for each in editor.client.log_messages)


async def test_an_editor_that_takes_no_edits_is_sent_none(project):
    plan = best_plan(project.copy("weight_range").analyze())
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.apply_edit = None
    editor = await Editor(project.root).start(project.cache.folder, None, project.program, capabilities)
    uri = editor.uri("quantize.py")
    commands = ("qdqlint.applyPlan", uri, 0, plan), ("qdqlint.fix", uri, 25)
    told = [(await told_after(editor, *each)).message for each in commands]
    await editor.stop()
    assert all("This editor takes no edits from a server" in each for each in told)
    assert not editor.applied
    assert re.search(r"^\+.*is_per_channel=True", editor.client.log_messages[-1].message, re.MULTILINE)


async def test_the_fix_command_shows_each_step_and_logs_the_whole_result(project, editor):
    project.copy("weight_range").analyze()
    shown = (await told_after(editor, "qdqlint.fix", editor.uri("quantize.py"), 25)).message
    assert shown.startswith("qdqlint: Measured: output 16.1 → 30.")
    assert shown.endswith("Save quantize.py to keep it. The whole result is in qdqlint's output.")
    assert len(shown) < 200
    whole = editor.client.log_messages[-1].message
    assert "\nUse per-channel weights for all layers.\n" in whole
    assert "the rest of the script was not run" in whole

    # With a percentage at the start, VS Code drops each step that has none.
    ((_, begin),) = editor.progress("begin")
    assert begin.percentage is None
    steps = [each.message for _, each in editor.progress("report")]
    assert steps[0] == "Planning"
    assert steps[1].startswith("Trial 1: use per-channel weights")
    assert steps[2].startswith("Trial 1: output 16.1 → 30.")
