"""One worker process, as its parent sees it."""

from __future__ import annotations

import codecs
import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import msgpack

from qdqlint.report.messages import Exited, Frames, Message, decode, encode

_WORKER = Path(__file__).parent.parent / "worker" / "__main__.py"
_TAIL = 16_384


class WorkerProcess:
    def __init__(self, python: str, env: Mapping[str, str], cwd: str) -> None:
        self.on_output: Callable[[str], None] = lambda text: None
        self.output_tail = ""
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [python, str(_WORKER), os.path.dirname(msgpack.__file__)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._readers = [
            threading.Thread(target=self._read_frames, args=(self._process.stdout,), daemon=True),
            threading.Thread(target=self._read_output, args=(self._process.stderr,), daemon=True),
        ]
        for thread in (*self._readers, threading.Thread(target=self._await_exit, daemon=True)):
            thread.start()

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def send(self, message: Message) -> None:
        assert self._process.stdin
        rest = memoryview(encode(message, lambda data: msgpack.packb(data, unicode_errors="surrogateescape")))
        with contextlib.suppress(OSError, ValueError):  # A worker that is gone shows as `Exited`.
            while rest:
                rest = rest[self._process.stdin.write(rest) :]

    def receive(self, timeout_s: float) -> Message | None:
        try:
            return self._messages.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def kill(self) -> None:
        if self.is_alive:
            kill_group(self.pid)
            self._process.wait()

    def _read_frames(self, stream: IO[bytes]) -> None:
        frames = Frames()
        with stream:
            while data := stream.read(1 << 16):
                for frame in frames.feed(data):
                    self._messages.put(decode(frame, msgpack.unpackb))

    def _read_output(self, stream: IO[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with stream:
            while data := stream.read(1 << 16):
                text = decoder.decode(data)
                self.output_tail = (self.output_tail + text)[-_TAIL:]
                self.on_output(text)

    def _await_exit(self) -> None:
        code = self._process.wait()
        if os.name == "posix":
            kill_group(self.pid)
        for reader in self._readers:
            reader.join(timeout=1)  # A process that left the group may hold the pipes for ever.
        assert self._process.stdin
        self._process.stdin.close()
        self._messages.put(Exited(code))


def kill_group(pid: int) -> None:
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    else:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
