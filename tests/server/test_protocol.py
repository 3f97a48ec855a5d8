"""What the specification asks of a server's life, which pygls leaves to us."""

import asyncio
import concurrent.futures
import gc
import json
import re
import subprocess
import sys

import pytest
from lsprotocol import types

from qdqlint.server.app import create

INITIALIZE = {"id": "start", "method": "initialize", "params": {"capabilities": {}}}


def lenses(name):
    return {"id": name, "method": "textDocument/codeLens", "params": {"textDocument": {"uri": "untitled:a"}}}


@pytest.mark.parametrize(
    ("messages", "errors", "status"),
    [
        (
            [lenses("early"), INITIALIZE, lenses("due"), {"id": "end", "method": "shutdown"}, lenses("late")],
            {"early": -32002, "start": None, "due": None, "end": None, "late": -32600},
            0,
        ),
        ([INITIALIZE], {"start": None}, 1),
    ],
)
def test_requests_out_of_turn_are_answered_and_the_status_tells_of_a_shutdown(messages, errors, status):
    bodies = (json.dumps({"jsonrpc": "2.0", **each}) for each in (*messages, {"method": "exit"}))
    sent = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies).encode()
    server = subprocess.run([sys.executable, "-m", "qdqlint", "serve"], input=sent, capture_output=True)
    answers = map(json.loads, re.split(rb"Content-Length.*?\r\n\r\n", server.stdout, flags=re.DOTALL)[1:])
    assert {each["id"]: each.get("error", {}).get("code") for each in answers} == errors
    assert server.returncode == status


async def test_keystrokes_leave_nothing_behind():
    def futures():
        gc.collect()
        kinds = asyncio.Future, concurrent.futures.Future
        return sum(issubclass(type(each), kinds) for each in gc.get_objects())

    protocol = create().protocol
    protocol.handle_message(types.InitializeRequest(1, types.InitializeParams(types.ClientCapabilities())))
    item = types.TextDocumentItem("untitled:a", "python", 0, "")
    protocol.handle_message(types.DidOpenTextDocumentNotification(types.DidOpenTextDocumentParams(item)))
    before = futures()
    for version in range(20):
        document = types.VersionedTextDocumentIdentifier(version, item.uri)
        changes = [types.TextDocumentContentChangeWholeDocument("x")]
        params = types.DidChangeTextDocumentParams(document, changes)
        protocol.handle_message(types.DidChangeTextDocumentNotification(params))
    assert futures() <= before
