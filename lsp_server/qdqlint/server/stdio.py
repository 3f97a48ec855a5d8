"""Serves on stdin and stdout. pygls's own reader goes to a thread and back three times for a message."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import threading
from typing import cast

from pygls.io_ import run_async
from pygls.lsp.server import LanguageServer

from qdqlint.server.app import create
from qdqlint.server.protocol import StrictProtocol, is_worth_logging

_SWITCH_S = 0.001
"""The longest that a busy thread keeps a message waiting, such as the one that decodes a worker's results."""


def serve() -> None:
    # pygls warns of each cancellation that comes too late, and editors show that among the script's output.
    logging.getLogger("pygls").setLevel(logging.ERROR)
    logging.getLogger("pygls.protocol.json_rpc").addFilter(is_worth_logging)
    sys.setswitchinterval(_SWITCH_S)
    server = create()
    server.protocol.set_writer(_Output())
    try:
        with contextlib.suppress(asyncio.IncompleteReadError, BrokenPipeError, KeyboardInterrupt, SystemExit):
            asyncio.run(_answer(server))
    finally:
        server.tasks.cancel_all()
        server.scripts.workers.close()
        server.shutdown()  # type: ignore[no-untyped-call]
    if not cast(StrictProtocol, server.protocol).was_shut_down:
        sys.exit(1)  # As the specification asks.


class _Output:
    def write(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def close(self) -> None:
        """At `exit`, a run may have more to say. pygls answers a failed write with another, without end."""


async def _answer(server: LanguageServer) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()

    def read() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            try:
                while data := os.read(sys.stdin.fileno(), 1 << 20):
                    loop.call_soon_threadsafe(reader.feed_data, data)
            finally:
                loop.call_soon_threadsafe(reader.feed_eof)

    threading.Thread(target=read, daemon=True).start()
    await run_async(threading.Event(), reader, server.protocol, error_handler=server.report_server_error)
