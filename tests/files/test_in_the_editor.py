"""Ranges, edits and URIs, through a real client."""

import dataclasses
import re

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from tests.files.savings import FIXED, SAVINGS, SCRIPT, TITLE, UNDERLINED, saved, saved_apart

pytestmark = pytest.mark.no_torch

CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


def offset(text, position, encoding):
    """As the protocol defines it."""
    codec, width = CODECS[encoding]
    start = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))][position.line]
    return start + len(text[start:].encode(codec)[: position.character * width].decode(codec))


def applied(text, edits, encoding="utf-16"):
    for edit in reversed(edits):
        start, end = (offset(text, each, encoding) for each in (edit.range.start, edit.range.end))
        text = text[:start] + edit.new_text + text[end:]
    return text


def show(editor, uri, text, version=1):
    item = types.TextDocumentItem(uri, "python", version, text)
    editor.client.text_document_did_open(types.DidOpenTextDocumentParams(item))


async def flagged(editor, uri):
    found = await editor.until(lambda: editor.client.diagnostics.get(uri))
    return next(each for each in found if each.message.startswith("conv"))


async def offered(editor, uri):
    span = (await flagged(editor, uri)).range
    params = types.CodeActionParams(types.TextDocumentIdentifier(uri), span, types.CodeActionContext([]))
    actions = await editor.client.text_document_code_action_async(params)
    return next(each for each in actions if each.title.startswith(f"{TITLE} ("))


@pytest.mark.parametrize("encoding", CODECS)
async def test_ranges_and_edits_in_every_saving(project, start_editor, encoding):
    editor = await start_editor(encoding)
    # Most editors keep a BOM to themselves.
    cases = [*((name, each, "") for name, each in SAVINGS.items()), ("sent", SAVINGS["bom"], "\ufeff")]
    for name, saving, bom in cases:
        path = saved(project, dataclasses.replace(saving, name=f"{name}/{saving.name}"))
        show(editor, uri := path.as_uri(), text := bom + saving.text(SCRIPT), version=7)
        span = (await flagged(editor, uri)).range
        assert text[offset(text, span.start, encoding) : offset(text, span.end, encoding)] == UNDERLINED, name

        (change,) = (await offered(editor, uri)).edit.document_changes
        assert (change.text_document.uri, change.text_document.version) == (uri, 7)
        assert applied(text, change.edits, encoding) == bom + saving.text(FIXED), name

        everything = types.Range(types.Position(0, 0), types.Position(99, 0))
        params = types.InlayHintParams(types.TextDocumentIdentifier(uri), everything)
        hints = await editor.client.text_document_inlay_hint_async(params)
        before = sorted(text[: offset(text, hint.position, encoding)] for hint in hints)
        assert [each[-8:] for each in before] == ["Conv2d()", "Linear()"], name


async def test_a_linked_folder_keeps_the_editors_spelling_for_files_that_are_not_open(project, start_editor):
    saved_apart(project)
    (link := project.root.with_name("linked 100%")).symlink_to(project.root)
    editor = await start_editor(root=link)
    editor.open("quantize.py")
    await flagged(editor, editor.uri("model.py"))
    editor.client.text_document_did_close(types.DidCloseTextDocumentParams(editor.document("quantize.py")))
    (change,) = (await offered(editor, editor.uri("model.py"))).edit.document_changes
    assert change.text_document.uri == editor.uri("quantize.py")
    assert all(uri.startswith(link.as_uri()) for uri in editor.client.diagnostics)


async def test_a_file_that_is_open_through_two_links_has_its_diagnostics_in_both(project, start_editor):
    (project.root / "link.py").symlink_to(saved(project, SAVINGS["plain"]))
    editor = await start_editor()
    for name in ("link.py", "quantize.py"):
        editor.open(name)
        await flagged(editor, editor.uri(name))
    await editor.hover("link.py", 0)
    assert editor.diagnostics("link.py") == editor.diagnostics("quantize.py")

    editor.type("link.py", "# Unsaved.\n" + SCRIPT)
    editor.client.text_document_did_close(types.DidCloseTextDocumentParams(editor.document("quantize.py")))
    await editor.until(lambda: not editor.diagnostics("quantize.py"))
    assert (await flagged(editor, editor.uri("link.py"))).range.start.line == 1


async def test_an_editor_without_versions_gets_an_edit_only_while_its_text_is_the_same(project, start_editor):
    saved(project, SAVINGS["plain"])
    editor = await start_editor(versions=False)
    editor.open("quantize.py")
    action = await offered(editor, uri := editor.uri("quantize.py"))
    assert (action.edit, action.disabled) == (None, None)
    assert action.is_preferred is not None
    resolved = await editor.client.code_action_resolve_async(action)
    assert applied(SCRIPT, resolved.edit.changes[uri]) == FIXED

    editor.type("quantize.py", "# A new line.\n" + SCRIPT)
    with pytest.raises(JsonRpcException, match="The text has changed"):
        await editor.client.code_action_resolve_async(action)


async def test_a_closed_file_that_changed_on_disk_gets_an_edit_for_its_new_text(project, start_editor):
    saved_apart(project)
    editor = await start_editor(versions=False, resolves=False)
    editor.open("model.py")
    script = editor.uri("quantize.py")
    for header in ("", "# Another program wrote this, and the editor watches no files.\n"):
        project.write("quantize.py", header + SCRIPT)
        action = await offered(editor, editor.uri("model.py"))
        assert applied(header + SCRIPT, action.edit.changes[script]) == header + FIXED


async def test_a_mistyped_setting_of_the_editor_is_named(project, start_editor):
    saved(project, SAVINGS["plain"])
    editor = await start_editor(settings={"sqnrThresholdDb": 3})
    editor.open("quantize.py")
    (shown,) = await editor.until(lambda: editor.client.messages)
    assert "the editor's settings: unknown setting `sqnrThresholdDb`" in shown.message
    assert "did you mean `sqnr-threshold-db`?" in shown.message
