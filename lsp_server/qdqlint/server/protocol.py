"""Where pygls falls short of the specification, or of a server that runs for days."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lsprotocol import types
from pygls.protocol import LanguageServerProtocol, lsp_method


class Protocol(LanguageServerProtocol):
    @property
    def was_shut_down(self) -> bool:
        return self._shutdown

    def handle_message(self, message: Any) -> None:
        method = getattr(message, "method", None)
        if refusal := self._refusal(method):
            if hasattr(message, "id"):
                self._send_response(message.id, error=refusal)
            return
        super().handle_message(message)
        # pygls keeps a future for each notification, which is one for each keystroke.
        for key in [key for key, future in self._request_futures.items() if future.done()]:
            del self._request_futures[key]

    def _refusal(self, method: str | None) -> types.ResponseError | None:
        if method in (None, types.EXIT):
            return None
        if self._shutdown:
            return types.ResponseError(types.ErrorCodes.InvalidRequest, "The server has been shut down.")
        if self._workspace is None and method != types.INITIALIZE:
            return types.ResponseError(types.ErrorCodes.ServerNotInitialized, "`initialize` must come first.")
        return None

    @lsp_method(types.TEXT_DOCUMENT_DID_CHANGE)
    def lsp_text_document__did_change(self, params: types.DidChangeTextDocumentParams) -> Iterator[Any]:
        """`Documents` applies the changes, so pygls's copy of the text is not kept up."""
        yield self.fm.features[types.TEXT_DOCUMENT_DID_CHANGE], (params,), None
