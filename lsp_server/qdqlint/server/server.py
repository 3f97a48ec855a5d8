"""The state that the features share."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine, Sequence
from typing import Any

from lsprotocol import types
from pygls.exceptions import FeatureRequestError, JsonRpcException, JsonRpcInvalidParams, PyglsError
from pygls.lsp.server import LanguageServer
from pygls.protocol import default_converter

from qdqlint import __version__
from qdqlint.printable import printable
from qdqlint.server.diagnostics import DiagnosticPublisher
from qdqlint.server.documents import Documents
from qdqlint.server.lens_refresh import LensRefresh
from qdqlint.server.protocol import StrictProtocol
from qdqlint.server.scripts import Script, Scripts
from qdqlint.server.status import status_of
from qdqlint.server.task_queue import TaskQueue
from qdqlint.session.fault_log import own_fault


class Server(LanguageServer):
    """Holds the open documents, the scripts and the queue of tasks, and tells the editor of changes."""

    def __init__(self) -> None:
        converter = default_converter()  # type: ignore[no-untyped-call]
        super().__init__(
            "qdqlint", __version__, protocol_cls=StrictProtocol, converter_factory=lambda: converter
        )
        self.documents = Documents(lambda text: self.workspace.position_codec.client_num_units(text))
        self.scripts = Scripts(self.documents, self.warn)
        self.tasks = TaskQueue(self, self.show_status)
        self.lens_refresh = LensRefresh(self)
        self._status: list[dict[str, Any]] = []
        self._started: set[asyncio.Task[None]] = set()
        self._publisher = DiagnosticPublisher(self, self.documents, converter.unstructure)

    def client_has(self, capability: str) -> Any:
        """The value of a client capability, such as `window.show_document.support`, or else None."""
        found: Any = self.client_capabilities
        for name in capability.split("."):
            found = found and getattr(found, name)
        return found

    def client_opts_for(self, name: str) -> bool:
        """Whether it has set one of our experimental capabilities."""
        experimental = self.client_capabilities.experimental
        return isinstance(experimental, dict) and experimental.get(name) is True

    def warn(self, message: str) -> None:
        self.window_show_message(types.ShowMessageParams(types.MessageType.Warning, _plain(message)))

    def inform(self, message: str) -> None:
        self.window_show_message(types.ShowMessageParams(types.MessageType.Info, _plain(message)))

    def log(self, text: str) -> None:
        self.window_log_message(types.LogMessageParams(types.MessageType.Log, text))

    async def ask(self, question: str, answers: Sequence[str], refusal: str) -> int | None:
        """The position of the answer, if the user gives one. `refusal` is for an editor that cannot ask."""
        items = [types.MessageActionItem(printable(each)) for each in answers]
        params = types.ShowMessageRequestParams(types.MessageType.Info, _plain(question), items)
        try:
            chosen = await self.window_show_message_request_async(params)
        except JsonRpcException:
            raise JsonRpcInvalidParams(refusal) from None
        return items.index(chosen) if chosen in items else None

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        """For the part of a command that goes on after its answer."""

        async def reporting_faults() -> None:
            try:
                await work
            except Exception as error:
                self.report_server_error(error, PyglsError)

        self._started.add(task := asyncio.ensure_future(reporting_faults()))
        task.add_done_callback(self._started.discard)

    def report_server_error(self, error: Exception, source: object) -> None:
        """A request's own answer tells of its error."""
        if source is not FeatureRequestError:
            message = own_fault(sys.exc_info()[1] or error)  # pygls passes on a summary only.
            self.window_show_message(types.ShowMessageParams(types.MessageType.Error, message))

    def show_results(self) -> None:
        """Call after anything that can change what the editor should show."""
        self._publish(self.scripts.all(), is_typing=False)

    def show_edit(self, path: str | None) -> None:
        if scripts := self.scripts.using(path):
            self._publish(scripts, is_typing=True)

    def _publish(self, changed: list[Script], is_typing: bool) -> None:
        for script in changed:
            script.forget_view()
        self._publisher.publish(self.scripts.all(), self.show_status, is_typing)

    def show_status(self) -> None:
        """Sends a notification of our own, from which a client can fill a status bar."""
        status = [status_of(each, self.documents, self.tasks) for each in self.scripts.all()]
        if status != self._status:
            self._status = status
            self.protocol.notify("qdqlint/status", {"scripts": status})

    def show_new_results(self) -> None:
        """For changes that the editor cannot know of, and so will not ask about by itself."""
        self.show_results()
        if self.client_has("workspace.code_lens.refresh_support"):
            self.workspace_code_lens_refresh(None)
        if self.client_has("workspace.inlay_hint.refresh_support"):
            self.workspace_inlay_hint_refresh(None)


def _plain(message: str) -> str:
    """It may quote a workspace's text, and VS Code turns `[a](command:b)` into a link that runs `b`."""
    return f"qdqlint: {printable(message)}".replace("](", "] (")
