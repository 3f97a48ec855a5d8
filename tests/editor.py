"""An editor's side of the protocol, on pytest-lsp's client."""

import asyncio
import os
import sys
from pathlib import Path
from unittest import mock

from lsprotocol import types
from pygls.uris import to_fs_path
from pytest_lsp import client_capabilities, make_test_lsp_client

_PATIENCE_S = 180
SETTINGS = {"env": {"PYTEST_CURRENT_TEST": ""}}
"""Those of `Project.session`, so that the server finds its results fresh."""


class Editor:
    def __init__(self, root):
        self.root = root
        self.texts = {}
        self.versions = {}
        self.client = make_test_lsp_client()
        self.applied = []
        self.lens_refreshes = 0
        self.refuse_edit = None
        """A function that answers `workspace/applyEdit` in place of applying the edit."""
        self.status = {}
        """What `qdqlint/status` last said of each script, by its name."""
        self.server = None
        """The server's process, once it is started."""
        self.initialized = None
        """Its answer to `initialize`."""

        @self.client.feature(types.WORKSPACE_APPLY_EDIT)
        def apply_edit(params):
            if self.refuse_edit:
                return self.refuse_edit()
            self.apply(params.edit)
            self.applied.append(params)
            return types.ApplyWorkspaceEditResult(applied=True)

        @self.client.feature("qdqlint/status")
        def keep_status(params):
            self.status = {each.name: each for each in params.scripts}

        @self.client.feature(types.WORKSPACE_CODE_LENS_REFRESH)
        def count_refresh(params):
            self.lens_refreshes += 1

        for method in (types.WORKSPACE_INLAY_HINT_REFRESH, types.CLIENT_REGISTER_CAPABILITY):
            self.client.feature(method)(lambda params: None)

    async def start(self, cache, settings=None, program=("-m", "qdqlint"), capabilities=None):
        env = {**os.environ, "QDQLINT_CACHE_DIR": str(cache)}
        spawn = asyncio.create_subprocess_exec

        async def spawn_and_keep(*command, **options):
            self.server = await spawn(*command, **options)
            return self.server

        with mock.patch("asyncio.create_subprocess_exec", spawn_and_keep):  # pygls does not hand it out.
            await self.client.start_io(sys.executable, *program, "serve", env=env)
        self.initialized = await self.client.initialize_session(
            types.InitializeParams(
                capabilities or client_capabilities("visual-studio-code"),
                root_uri=self.root.as_uri(),
                initialization_options={"settings": {**SETTINGS, **(settings or {})}},
            )
        )
        return self

    async def stop(self):
        await self.client.shutdown_session()
        await self.client.stop()

    def uri(self, name):
        return (self.root / name).as_uri()

    def document(self, name):
        return types.TextDocumentIdentifier(self.uri(name))

    def open(self, name):
        self.texts[name], self.versions[name] = (self.root / name).read_bytes().decode("utf-8-sig"), 1
        item = types.TextDocumentItem(self.uri(name), "python", 1, self.texts[name])
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def type(self, name, text):
        self.texts[name] = text
        self.versions[name] += 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(self.versions[name], self.uri(name)),
                [types.TextDocumentContentChangeWholeDocument(text)],
            )
        )

    def save(self, name):
        (self.root / name).write_bytes(self.texts[name].encode())
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(self.document(name)))

    def apply(self, edit):
        changes = dict(edit.changes or {})
        for each in edit.document_changes or ():
            if isinstance(each, types.CreateFile):
                Path(to_fs_path(each.uri)).touch(exist_ok=False)
            else:
                changes[each.text_document.uri] = each.edits
        for uri, edits in changes.items():
            name = str(Path(to_fs_path(uri)).relative_to(self.root))
            if name not in self.texts:
                self.open(name)
            self.type(name, _edited(self.texts[name], edits))

    def diagnostics(self, name, code=None):
        found = self.client.diagnostics.get(self.uri(name), [])
        return [each for each in found if code in (None, each.code)]

    async def until(self, condition):
        async def poll():
            while not (result := condition()):
                await asyncio.sleep(0.02)
            return result

        return await asyncio.wait_for(poll(), _PATIENCE_S)

    def progress(self, kind):
        return [
            (token, report)
            for token, reports in self.client.progress_reports.items()
            for report in reports
            if report.kind == kind
        ]

    async def command(self, name, *arguments):
        params = types.ExecuteCommandParams(name, list(arguments))
        return await self.client.workspace_execute_command_async(params)

    async def hover(self, name, line):
        """Lines count from 0, as in the protocol."""
        params = types.HoverParams(self.document(name), types.Position(line, 10))
        found = await self.client.text_document_hover_async(params)
        return found and found.contents.value

    async def lenses(self, name):
        return await self.client.text_document_code_lens_async(types.CodeLensParams(self.document(name)))

    async def actions(self, name, span):
        params = types.CodeActionParams(self.document(name), span, types.CodeActionContext([]))
        return await self.client.text_document_code_action_async(params)


def _edited(text, edits):
    """Applies edits in UTF-16 code units, as the protocol says."""
    lines = [line.encode("utf-16-le") + b"\n\0" for line in text.split("\n")]

    def offset(position):
        return sum(map(len, lines[: position.line])) + 2 * position.character

    data = text.encode("utf-16-le")
    for edit in sorted(edits, key=lambda each: offset(each.range.start))[::-1]:
        data = (
            data[: offset(edit.range.start)]
            + edit.new_text.encode("utf-16-le")
            + data[offset(edit.range.end) :]
        )
    return data.decode("utf-16-le")
