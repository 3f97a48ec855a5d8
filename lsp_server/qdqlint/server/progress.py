"""How a run shows in the editor: a progress bar that can cancel it, and a log of what it prints."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Callable

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

_PATIENCE_S = 2.0
_RATE = 0.1, 20_000
"""Seconds between two messages to the log, and the most characters in one."""
_FLOOD_CHARACTERS, _FLOOD_RATE = 500_000, (5.0, 2_000)
"""Once a run has logged that much. An editor keeps all that it is sent."""


class ProgressBar:
    """A task's `$/progress`, for an editor that shows it."""

    def __init__(self, server: LanguageServer, cancel: Callable[[], None]) -> None:
        self._server = server
        self._cancel = cancel
        self._token: str | None = None

    async def begin(self, title: str) -> None:
        window, progress = self._server.client_capabilities.window, self._server.work_done_progress
        if not (window and window.work_done_progress):
            return
        token = str(uuid.uuid4())
        try:
            await asyncio.wait_for(asyncio.shield(progress.create_async(token)), _PATIENCE_S)
        except (JsonRpcException, asyncio.TimeoutError):
            return  # The run matters more than its bar.
        self._token = token
        progress.begin(token, types.WorkDoneProgressBegin(title=title, cancellable=True))
        progress.tokens[token].add_done_callback(lambda _: self._cancel())

    def report(self, message: str, fraction: float | None) -> None:
        """The protocol's `percentage` must only rise, and `fraction` starts anew with each stage."""
        if self._token:
            message += "" if fraction is None else f" ({fraction:.0%})"
            self._server.work_done_progress.report(self._token, types.WorkDoneProgressReport(message=message))

    def end(self, message: str | None) -> None:
        if self._token:
            self._server.work_done_progress.end(self._token, types.WorkDoneProgressEnd(message=message))
            self._token = None


class OutputLog:
    """Passes a script's output to the editor's log in whole lines, at a rate that it can take."""

    def __init__(self, server: LanguageServer, loop: asyncio.AbstractEventLoop) -> None:
        self._server = server
        self._loop = loop
        self._lock = threading.Lock()
        self._text = ""
        self._dropped = 0
        self._is_due = False
        self._sent = 0

    def write(self, text: str) -> None:
        every_s, most = _FLOOD_RATE if self._sent > _FLOOD_CHARACTERS else _RATE
        with self._lock:
            self._text += text
            self._dropped += max(0, len(self._text) - most)
            self._text = self._text[-most:]
            was_due, self._is_due = self._is_due, True
        if not was_due and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._loop.call_later(every_s, self.flush))

    def flush(self, everything: bool = False) -> None:
        with self._lock:
            text = self._text.removesuffix("\n") + "\n" if everything else self._text
            lines, _, self._text = text.rpartition("\n")
            dropped, self._dropped, self._is_due = self._dropped, 0, False
        if text := f"[{dropped:,} characters left out]\n" * bool(dropped) + lines:
            self._sent += len(text)
            self._server.window_log_message(types.LogMessageParams(types.MessageType.Log, text))
