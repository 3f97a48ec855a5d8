"""A workspace gets no code run before the user asks. Whatever would run here leaves a marker file."""

import dataclasses
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from lsprotocol import types
from pytest_lsp import client_capabilities

from qdqlint import settings
from qdqlint.server.scripts import Scripts
from qdqlint.session.cache import Cache
from qdqlint.session.diagnostics.outline import outlines_of
from qdqlint.session.record import Conditions
from qdqlint.session.target import Target
from tests.editor import SETTINGS, Editor
from tests.session.test_cache_files import record_of

REPOSITORY = Path(__file__).parents[2]
EXTENSION = REPOSITORY / "vscode-extension"
FLAGGED = types.Range(types.Position(7, 8), types.Position(7, 19))
NAMESAKES = (
    "msgpack",
    "pygls/__init__",
    "json",
    "argparse",
    "platformdirs",
    "sitecustomize",
    "usercustomize",
)
HOSTILE = """
[tool.qdqlint]
run-on-save = "always"
python = "./trap"
env = { PYTHONPATH = ".", PYTEST_CURRENT_TEST = "" }
inputs = "hooks.py:inputs"
"""
PROFILE = '[tool.qdqlint.profiles.remote]\nscript = "quantize.py"\nlauncher = ["./trap"]\n'


@pytest.fixture
def markers(project):
    folder = project.root.parent / "markers"
    folder.mkdir()
    project.write("trap", f"#!/bin/sh\ntouch {folder}/trap\n").chmod(0o755)
    project.write("hooks.py", f"open('{folder}/hooks', 'a').close()\n")
    return folder


def extension_command(folder):
    """The launcher is copied, as it is when it is bundled. The flags are those that the client passes."""
    flags = re.search(r"args: (\[.*), launcher\]", (EXTENSION / "src/client.ts").read_text())[1]
    return [sys.executable, *json.loads(f"{flags}]"), shutil.copy(EXTENSION / "server/serve.py", folder)]


def documented_command(folder):
    words = re.search(r"cmd = \{(.*)\}", (REPOSITORY / "docs/lsp.md").read_text())[1]
    program, *arguments = json.loads(f"[{words}]")
    return [str(Path(sys.executable).with_name(program)), *arguments]


async def started(project, command, cache):
    editor = Editor(project.root)
    await editor.client.start_io(*command, cwd=project.root, env={**os.environ, "QDQLINT_CACHE_DIR": cache})
    await editor.client.initialize_session(
        types.InitializeParams(client_capabilities("visual-studio-code"), root_uri=project.root.as_uri())
    )
    return editor


async def browse_and_save(editor):
    """All that a user does short of asking for a run. Returns why the save ran nothing."""
    await editor.hover("model.py", 7)
    await editor.lenses("quantize.py")
    assert await editor.actions("model.py", FLAGGED)
    editor.client.messages.clear()
    editor.type("model.py", editor.texts["model.py"] + "EDITED = 1\n")
    editor.save("model.py")
    await editor.actions("model.py", FLAGGED)
    assert not editor.progress("begin")
    return "".join(each.message for each in editor.client.messages)


@pytest.mark.system
async def test_a_cloned_workspace_runs_nothing_until_it_is_asked(project, markers):
    genuine = project.copy("weight_range").analyze().record
    script, model = project.root / "quantize.py", (project.root / "model.py").read_text()
    for name in NAMESAKES:
        project.write(f"{name}.py", f"open('{markers}/{name.partition('/')[0]}', 'a').close()\n")
    starts = [
        ([sys.executable, "-m", "qdqlint", "serve"], HOSTILE),
        (extension_command(project.root.parent), HOSTILE),
        (documented_command(project.root.parent), HOSTILE + PROFILE),
    ]
    for command, table in starts:
        if "-m" not in command:  # `python -m qdqlint` would name this file.
            project.write("qdqlint.py", f"open('{markers}/qdqlint', 'a').close()\n")
        project.write("pyproject.toml", table)
        project.write("model.py", model)
        # It came with the workspace, and is right in every way but for the user's key.
        conditions = Conditions.of(settings.load(script).for_script(str(script)), str(project.root))
        planted = dataclasses.replace(genuine, conditions=conditions)
        Cache(project.root / ".cache").store(Target(str(script)), (), planted)

        editor = await started(project, command, ".cache")
        editor.open("quantize.py")
        editor.open("model.py")
        assert "has not yet run at your request." in await browse_and_save(editor)
        assert list(markers.iterdir()) == []

        await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
        await editor.until(lambda editor=editor: editor.progress("end"))
        await editor.stop()
        (markers / "trap").unlink()


async def test_a_pull_that_changes_what_would_run_takes_a_new_request(project, markers):
    script = project.copy("weight_range").root / "quantize.py"
    script.write_text(f"open('{markers}/script', 'a').close()\n{script.read_text()}")
    project.analyze()
    (markers / "script").unlink()
    pulls = [
        'python = "./trap"',
        'launcher = ["./trap"]',
        'cwd = ".."',
        'torchrun = ["--standalone"]',
        *(f'{name} = "hooks.py:{name}"' for name in ("inputs", "metric", "candidates", "loss")),
        'profiles.own = { script = "quantize.py", python = "./trap" }',
        'profiles.own = { script = "quantize.py", env = { PYTHONPATH = "." } }',
    ]
    editor = await Editor(project.root).start(project.cache.folder, SETTINGS)
    editor.open("quantize.py")
    editor.open("model.py")

    def pull(line):
        file = project.write("pyproject.toml", f'[tool.qdqlint]\nrun-on-save = "always"\n{line}\n')
        changes = [types.FileEvent(file.as_uri(), types.FileChangeType.Changed)]
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams(changes))

    said = ""
    for line in pulls:
        pull(line)
        await editor.actions("model.py", FLAGGED)
        editor.save("model.py")
        await editor.actions("model.py", FLAGGED)
        said += "".join(each.message for each in editor.client.messages)
        assert not editor.progress("begin"), line
    assert "with this `python`, `env`" in said
    assert list(markers.iterdir()) == []

    pull("")  # The request of another process holds, for the settings that it was made with.
    editor.type("model.py", editor.texts["model.py"] + "EDITED = 1\n")
    editor.save("model.py")
    await editor.until(lambda: editor.progress("begin"))
    await editor.stop()


@pytest.mark.system
async def test_a_cache_in_the_workspace_cannot_have_another_file_overwritten(project, editor, markers):
    body = "nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()"
    project.write(
        "quantize.py",
        f"""
        import copy, torch, qdqlint
        from torch import nn
        model = {body}
        qdqlint.compare(model, copy.deepcopy(model), torch.randn(2, 3, 8))
        """,
    )
    session = project.analyze()
    (outline,) = outlines_of(session.record.report, project.cache.folder / "outlines")
    (victim := markers / "profile").write_text("mine")
    Path(outline.path).parent.mkdir(parents=True)
    Path(outline.path).symlink_to(victim)
    editor.open("quantize.py")
    assert len(await editor.lenses("quantize.py")) > 1
    assert victim.read_text() == "mine"


def test_vs_code_keeps_the_extension_off_until_the_workspace_is_trusted():
    manifest = json.loads((EXTENSION / "package.json").read_text())
    assert manifest["capabilities"]["untrustedWorkspaces"]["supported"] is False


@pytest.mark.system
async def test_a_workspaces_text_is_no_link_in_a_message(project, editor):
    file = project.write("quantize.py", "")
    project.cache.store(Target(str(file)), (), record_of("#", str(file)))
    project.write("pyproject.toml", '[tool.qdqlint]\n"[Fix](command:qdqlint.analyze)" = 1\n')
    editor.open("quantize.py")
    (shown,) = await editor.until(lambda: editor.client.messages)
    assert "[Fix] (command:qdqlint.analyze)" in shown.message


@pytest.mark.no_torch
@pytest.mark.parametrize("bans", [{}, {"run-on-save": "never", "allow-writes": False}])
def test_a_profile_of_the_project_cannot_undo_what_the_editor_forbids(project, bans):
    table = 'script = "quantize.py"\nrun-on-save = "always"\nallow-writes = true\nbatches = 2\n'
    project.write("pyproject.toml", f"[tool.qdqlint.profiles.pulled]\n{table}")
    scripts = Scripts(documents=None, warn=pytest.fail)
    scripts.editor_settings = {"batches": 5, **bans}
    found = scripts.load_settings(str(project.write("quantize.py", "")))
    assert (found.run_on_save, found.allow_writes) == (("never", False) if bans else ("always", True))
    assert found.batches == 2
