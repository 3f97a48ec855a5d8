"""Where pygls falls short of the specification, or of a server that runs for days."""

from __future__ import annotations

import json
from typing import Any

from lsprotocol import types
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
        if not (error := self._refusal(method)):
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


def send_json(protocol: LanguageServerProtocol, body: str) -> None:
    """Sends a message that is encoded already, in ASCII."""
    assert protocol.writer
    protocol.writer.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode("ascii"))
