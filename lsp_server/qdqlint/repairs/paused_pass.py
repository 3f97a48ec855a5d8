"""A forward pass that waits before each layer, so that all batches can reach a layer together."""

from __future__ import annotations

from collections.abc import Container
from queue import SimpleQueue
from threading import Thread

from qdqlint.repairs.batches import Call
from qdqlint.repairs.module_tree import LayerCall, ModuleTree, TreeLayer


class _PassClosed(BaseException):
    """Unwinds a pass whose rest is not needed."""


class PausedPass:
    """Its thread only keeps its place in the model's code: no two passes ever run at once."""

    def __init__(self, tree: ModuleTree, call: Call, stops: Container[TreeLayer], as_float: bool) -> None:
        self.waiting: LayerCall | None = None
        self._stops = stops
        self._goes_on: SimpleQueue[bool] = SimpleQueue()
        self._reached: SimpleQueue[LayerCall | BaseException | None] = SimpleQueue()
        self._thread = Thread(target=self._run, args=(tree, call, as_float), daemon=True)
        self._thread.start()

    def advance(self) -> None:
        """Runs up to the next layer of `stops`, or to the end."""
        self._goes_on.put(True)
        reached = self._reached.get()
        if isinstance(reached, BaseException):
            raise reached
        self.waiting = reached

    def call_of(self, layer: TreeLayer) -> LayerCall | None:
        return self.waiting if self.waiting and self.waiting.layer is layer else None

    def close(self) -> None:
        self._goes_on.put(False)
        self._thread.join()

    def _run(self, tree: ModuleTree, call: Call, as_float: bool) -> None:
        try:
            if self._goes_on.get():
                tree.run(call, self._pause, as_float)
            self._reached.put(None)
        except BaseException as error:
            self._reached.put(error)

    def _pause(self, call: LayerCall) -> None:
        if call.layer in self._stops:
            self._reached.put(call)
            if not self._goes_on.get():
                raise _PassClosed
