"""The least that an editor does, so that a round trip's time is the server's."""

from __future__ import annotations

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
from collections import Counter, deque
from pathlib import Path
from typing import IO, Any

_PATIENCE_S = 60
_CAPABILITIES = {
    "window": {"workDoneProgress": True},
    "textDocument": {"codeAction": {"disabledSupport": True}, "hover": {"contentFormat": ["markdown"]}},
    "workspace": {"workspaceEdit": {"documentChanges": True}},
}


class Client:
    def __init__(self, root: Path, cache: Path) -> None:
        self.heard: Counter[str] = Counter()
        """How many messages of each method the server has sent."""
        self.diagnostics: dict[str, list[Any]] = {}
        self.running: set[str] = set()
        """The tokens of the progress bars that have not ended."""
        self.status: list[Any] = []
        self.log: deque[str] = deque(maxlen=100)
        self.errors: list[str] = []
        """Those that the server showed to the user."""
        self._process = subprocess.Popen(
            [sys.executable, "-m", "qdqlint", "serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "QDQLINT_CACHE_DIR": str(cache)},
        )
        self.pid = self._process.pid
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._ids = itertools.count()
        self._writing = threading.Lock()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()
        self.request(
            "initialize", {"processId": None, "rootUri": root.as_uri(), "capabilities": _CAPABILITIES}
        )
        self.notify("initialized", {})

    def request(self, method: str, params: Any) -> Any:
        self._send({"id": next(self._ids), "method": method, "params": params})
        answer = self._answers.get(timeout=_PATIENCE_S)
        if "error" in answer:
            raise RuntimeError(f"{method} failed: {answer['error']}")
        return answer["result"]

    def notify(self, method: str, params: Any) -> None:
        self._send({"method": method, "params": params})

    def close(self) -> None:
        try:
            self.request("shutdown", None)
            self.notify("exit", None)
            self._process.wait(_PATIENCE_S)
        finally:
            self._process.kill()

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with self._writing:
            self._process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            self._process.stdin.flush()

    def _read(self, stream: IO[bytes]) -> None:
        while header := stream.readline():
            while stream.readline().strip():
                pass
            message = json.loads(stream.read(int(header.partition(b":")[2])))
            if "method" not in message:
                self._answers.put(message)
                continue
            self._hear(message["method"], message.get("params"))
            if "id" in message:
                self._send({"id": message["id"], "result": None})

    def _hear(self, method: str, params: Any) -> None:
        self.heard[method] += 1
        if method == "textDocument/publishDiagnostics":
            self.diagnostics[params["uri"]] = params["diagnostics"]
        elif method == "qdqlint/status":
            self.status = params["scripts"]
        elif method == "window/logMessage":
            self.log.append(params["message"])
        elif method == "window/showMessage" and params["type"] == 1:
            self.errors.append(params["message"])
        elif method == "$/progress":
            note = self.running.discard if params["value"]["kind"] == "end" else self.running.add
            note(params["token"])
