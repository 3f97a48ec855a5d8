"""Where pygls falls short of the specification, or of a server that runs for days."""

from __future__ import annotations

import json
import logging
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInternalError
from pygls.protocol import LanguageServerProtocol

_TRACKED_BY_US = (
    types.TEXT_DOCUMENT_DID_OPEN,
    types.TEXT_DOCUMENT_DID_CHANGE,
    types.TEXT_DOCUMENT_DID_CLOSE,
    types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS,
)


class StrictProtocol(LanguageServerProtocol):
    """Refuses requests that come before `initialize` or after `shutdown`, as the specification asks."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._was_initialized = self.was_shut_down = False
        # pygls's own handlers would keep a second copy of each text, and a future for each keystroke.
        for method in _TRACKED_BY_US:
            del self.fm.builtin_features[method]

    def handle_message(self, message: Any) -> None:
        method = getattr(message, "method", None)
        if not (error := self._refusal(method) or self._unknown_command(message)):
            self._was_initialized |= method == types.INITIALIZE
            self.was_shut_down |= method == types.SHUTDOWN
            super().handle_message(message)
        elif hasattr(message, "id"):
            send_json(self, json.dumps({"jsonrpc": "2.0", "id": message.id, "error": error}))

    def _refusal(self, method: str | None) -> dict[str, object] | None:
        if method in (None, types.EXIT):
            return None
        if self.was_shut_down:
            return {"code": types.ErrorCodes.InvalidRequest, "message": "The server has been shut down."}
        if not self._was_initialized and method != types.INITIALIZE:
            return {"code": types.ErrorCodes.ServerNotInitialized, "message": "`initialize` must come first."}
        return None

    def _unknown_command(self, message: Any) -> dict[str, object] | None:
        """pygls would answer with a traceback."""
        if not isinstance(message, types.ExecuteCommandRequest) or message.params.command in self.fm.commands:
            return None
        sentence = f"qdqlint has no command {message.params.command!r}."
        return {"code": types.ErrorCodes.InvalidParams, "message": sentence}


def is_worth_logging(record: logging.LogRecord) -> bool:
    """pygls logs a traceback for each request that is refused, although the answer says all there is."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, JsonRpcException) or isinstance(error, JsonRpcInternalError)


def send_json(protocol: LanguageServerProtocol, body: str) -> None:
    """Sends a message that is encoded already, in ASCII."""
    assert protocol.writer
    protocol.writer.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode("ascii"))
