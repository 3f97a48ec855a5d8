"""`workspace/codeLens/refresh` for lenses that time alone outdates, as it does a run's age."""

from __future__ import annotations

import asyncio

from pygls.lsp.server import LanguageServer


class LensRefresh:
    """One timer for all lenses. The editor answers a refresh by asking for them, which sets the next."""

    def __init__(self, server: LanguageServer) -> None:
        self._server = server
        self._timer: asyncio.TimerHandle | None = None

    def request_within(self, seconds: float) -> None:
        workspace, loop = self._server.client_capabilities.workspace, asyncio.get_running_loop()
        if not (workspace and workspace.code_lens and workspace.code_lens.refresh_support):
            return
        if self._timer and self._timer.when() <= loop.time() + seconds:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self._request)

    def _request(self) -> None:
        self._timer = None
        self._server.workspace_code_lens_refresh(None)
