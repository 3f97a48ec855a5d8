"""The fix with repairs, from the real server's action to a script that runs without qdqlint."""

import ast
import subprocess
import sys

import pytest
from lsprotocol import types
from pytest_lsp import client_capabilities

from tests.editor import Editor
from tests.project import printed_sqnr

pytestmark = pytest.mark.system

SCRIPT = """
    import copy
    import torch
    from torch import nn
    from torchao.quantization import IntxWeightOnlyConfig, quantize_

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 384)).eval()
    original = copy.deepcopy(model)
    wave = torch.linspace(0, 3, 384)
    batches = [torch.sin(wave * (1 + torch.rand(64, 1)) + torch.rand(64, 1)) for _ in range(4)]
    quantize_(model, IntxWeightOnlyConfig(weight_dtype=torch.int4))
    with torch.no_grad():
        got = [model(batch) for batch in batches][-1]
        want = original(batches[-1])
    print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""
QUANTIZE = types.Range(types.Position(10, 0), types.Position(10, 0))


async def repair_action(editor):
    editor.open("quantize.py")
    actions = await editor.actions("quantize.py", QUANTIZE)
    (action,) = (each for each in actions if "epair with" in each.title)
    return action


async def test_repairs_are_measured_once_chosen_and_applied_as_one_edit(project, editor):
    project.write("quantize.py", SCRIPT)
    project.analyze()
    action = await repair_action(editor)
    assert "(estimate: " in action.title
    assert not any("epair" in each.title for _, each in editor.progress("begin"))

    # lsprotocol's client takes an action with a command for a bare one, and makes that a string.
    command = ast.literal_eval(action.command)
    await editor.command(command["command"], *command["arguments"])
    await editor.until(lambda: editor.client.messages)
    assert "on unfitted inputs" in editor.client.messages[-1].message
    (applied,) = editor.applied
    assert applied.edit.document_changes[0] == types.CreateFile(editor.uri("qdq_repairs.py"))
    for name, text in editor.texts.items():
        project.write(name, text)
    without_qdqlint = "import sys; sys.modules['qdqlint'] = None; import quantize"
    printed = subprocess.check_output([sys.executable, "-c", without_qdqlint], cwd=project.root, text=True)
    assert printed_sqnr(printed) > project.printed_sqnr() + 3


async def test_an_editor_that_creates_no_files_is_told_why(project):
    project.write("quantize.py", SCRIPT)
    project.analyze()
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.workspace_edit.resource_operations = None
    editor = await Editor(project.root).start(project.cache.folder, capabilities=capabilities)
    action = await repair_action(editor)
    await editor.stop()
    assert action.disabled.reason.startswith("This editor cannot create qdq_repairs.py")
