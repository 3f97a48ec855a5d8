"""What the editor shows of results that are in the cache, for which the server runs no script."""

import os
import re
import stat

import pytest
from lsprotocol import types
from pygls.uris import to_fs_path

from tests.editor import SETTINGS

pytestmark = pytest.mark.recorded

LIBRARY_MODEL = """
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.ops import SqueezeExcitation

torch.manual_seed(0)
model = SqueezeExcitation(16, 16).eval()
with torch.no_grad():
    model.fc1.weight *= 8
    model.fc1.weight[0] *= 100
    model.fc1.bias[0] = -1e4
batch = torch.randn(16, 16, 1, 1)
config = xnnpack.get_symmetric_quantization_config()
quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
prepared = prepare_pt2e(torch.export.export(model, (batch,)).module(), quantizer)
prepared(batch)
convert_pt2e(prepared)
"""
EVERYTHING = types.Range(types.Position(0, 0), types.Position(1000, 0))


async def hints(editor, name):
    params = types.InlayHintParams(editor.document(name), EVERYTHING)
    return {each.position.line: each for each in await editor.client.text_document_inlay_hint_async(params)}


async def titles(editor, name):
    return [(each.range.start.line, each.command.title) for each in await editor.lenses(name)]


def position_in(editor, name, word):
    before = editor.texts[name].partition(word)[0].split("\n")
    return types.Position(len(before) - 1, len(before[-1]) + 2)


async def test_hints_lenses_and_hovers_of_a_model_that_two_scripts_share(project, editor):
    project.copy("weight_range").analyze()
    editor.open("model.py")

    hint = (await hints(editor, "model.py"))[7]
    assert re.fullmatch(r"int8 · 16.5 dB · 9\d% \(worst of 3\)", hint.label)
    assert editor.texts["model.py"].split("\n")[7][hint.position.character :].startswith("  # expect")
    assert [line for line, title in await titles(editor, "model.py") if "blocks.1.expand" in title] == [4, 14]
    assert "**blocks.0, blocks.1 and blocks.2**: 6 layers" in await editor.hover("model.py", 4)
    assert "6 layers, 6 quantized" in await editor.hover("model.py", 18)
    editor.open("quantize.py")
    rule = position_in(editor, "quantize.py", "set_global")
    assert "**The global config** took 8 layers" in await editor.hover("quantize.py", rule.line)
    summary, *others = (title for _, title in await titles(editor, "quantize.py"))
    assert summary.startswith("output 16.1 dB · 8 of 8 layers quantized · 15.5 KB")
    assert others == ["Re-run", "Fix…", "Report"]
    related = {each.message for each in editor.diagnostics("model.py")[0].related_information}
    assert related == {"blocks.1.expand is called here", "its config is set here"}

    project.write("second.py", editor.texts["quantize.py"].replace("range(4)", "range(2)"))
    project.analyze("second.py")
    editor.open("second.py")
    await editor.until(lambda: len(editor.diagnostics("model.py")) == 2)
    first, second = (each.message for each in editor.diagnostics("model.py"))
    assert ("[quantize.py]" in first, "[second.py]" in second) == (True, True)

    settings = {"qdqlint": {**SETTINGS, "inlay-hints": False, "sqnr-threshold-db": 10}}
    editor.client.workspace_did_change_configuration(types.DidChangeConfigurationParams(settings))
    await editor.until(lambda: not editor.diagnostics("model.py"))
    assert not await hints(editor, "model.py")
    assert not editor.progress("begin")


async def test_names_in_a_config_complete_and_lead_to_their_layer(project, editor):
    project.copy("misspelled_rule").analyze()
    editor.open("quantize.py")
    document = editor.document("quantize.py")

    params = types.DefinitionParams(document, position_in(editor, "quantize.py", '"encoder"'))
    (target,) = await editor.client.text_document_definition_async(params)
    assert "self.encoder = " in editor.texts["quantize.py"].split("\n")[target.range.start.line]

    editor.type("quantize.py", editor.texts["quantize.py"] + 'print("cl\nquantizer.set_module_name(\n    "cl')
    lines = editor.texts["quantize.py"].split("\n")

    async def complete(line):
        params = types.CompletionParams(document, types.Position(line, len(lines[line])))
        return await editor.client.text_document_completion_async(params)

    items = await complete(len(lines) - 1)
    assert [(each.label, each.text_edit.range.start.character) for each in items] == [
        ("encoder", 5),
        ("classifier", 5),
    ]
    assert await complete(len(lines) - 3) is None


async def test_a_library_model_has_an_outline_with_a_line_for_each_layer(project, editor):
    project.write("quantize.py", LIBRARY_MODEL)
    project.write("pyproject.toml", "[tool.qdqlint]\nrun-on-save = 'never'\n")
    project.analyze()
    editor.open("quantize.py")
    lens = next(
        each for each in await editor.lenses("quantize.py") if each.command.title.startswith("Outline")
    )
    assert lens.range.start.line == 6

    path = to_fs_path(await editor.command(lens.command.command, *lens.command.arguments))
    assert not os.stat(path).st_mode & stat.S_IWUSR
    editor.open(path)
    (diagnostic,) = await editor.until(lambda: editor.diagnostics(path, "low-sqnr"))
    line = diagnostic.range.start.line
    assert (
        editor.texts[path].split("\n")[line] == "  (fc1): Conv2d(16, 16, kernel_size=(1, 1), stride=(1, 1))"
    )
    assert line in await hints(editor, path)
    assert "| fc1 " in await editor.hover(path, line)

    action = (await editor.actions(path, diagnostic.range))[0]
    assert "(estimate: " in action.title, "it may not run, so nothing is measured"
    editor.apply(action.edit)
    assert "is_per_channel=True" in editor.texts["quantize.py"]


async def test_a_change_on_disk_marks_results_stale_and_runs_nothing(project, editor):
    project.copy("weight_range").analyze()
    editor.open("quantize.py")
    await editor.until(lambda: editor.diagnostics("model.py"))

    model = project.root / "model.py"
    model.write_text(model.read_text().replace("*= 60", "*= 2"))
    change = types.FileEvent(model.as_uri(), types.FileChangeType.Changed)
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))
    await editor.until(lambda: "stale: model.py changed" in editor.diagnostics("model.py")[0].message)
    assert not editor.progress("begin")

    event = types.WorkspaceFoldersChangeEvent([], [types.WorkspaceFolder(project.root.as_uri(), "project")])
    editor.client.workspace_did_change_workspace_folders(types.DidChangeWorkspaceFoldersParams(event))
    await editor.until(lambda: not editor.diagnostics("model.py"))
