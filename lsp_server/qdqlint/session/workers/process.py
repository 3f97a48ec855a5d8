"""One worker process, as its parent sees it."""

from __future__ import annotations

import codecs
import contextlib
import os
import queue
import subprocess
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO

import msgpack

import qdqlint
from qdqlint.report.messages import Aborted, Exited, FrameSplitter, Message, decode, encode
from qdqlint.session import fault_log
from qdqlint.session.remote.launcher import GREETING, Launcher, bundle
from qdqlint.session.workers import host

_WORKER = Path(qdqlint.__file__).parent / "worker" / "__main__.py"
_TAIL = 16_384
_EXIT_S = 2.0
_KILLED_S = 10.0


class WorkerProcess:
    """Starts a worker, exchanges messages with it, and kills it with all that it has started."""

    def __init__(
        self, python: str, env: Mapping[str, str], cwd: str, launcher: Launcher | None = None
    ) -> None:
        """With a launcher, the other arguments are meant for its side, and it gets our own environment."""
        self.launcher = launcher
        self._on_output: Callable[[str], None] | None = None
        self._output_lock = threading.Lock()
        self.output_tail = ""
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._greeted = threading.Event()
        self._drained = threading.Event()
        self._process = subprocess.Popen(
            launcher.command if launcher else [python, str(_WORKER), os.path.dirname(msgpack.__file__)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=None if launcher else env,
            cwd=None if launcher else cwd,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._readers = [
            threading.Thread(target=self._read_frames, args=(self._process.stdout,), daemon=True),
            threading.Thread(target=self._read_output, args=(self._process.stderr,), daemon=True),
        ]
        script = launcher.script(python, dict(env), cwd) if launcher else None
        writer = threading.Thread(target=self._write, args=(self._process.stdin, script), daemon=True)
        for thread in (*self._readers, writer, threading.Thread(target=self._await_exit, daemon=True)):
            thread.start()

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def listen(self, on_output: Callable[[str], None]) -> None:
        """The first listener also gets what came before it, which is all that a failing launcher says."""
        with self._output_lock:
            if self._on_output:
                self.output_tail = ""
            elif self.output_tail:
                on_output(self.output_tail)
            self._on_output = on_output

    def send(self, message: Message) -> None:
        self._outbox.put(encode(message, lambda data: msgpack.packb(data, unicode_errors="surrogatepass")))

    def receive(self, timeout_s: float) -> Message | None:
        try:
            return self._messages.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def kill(self) -> None:
        if self.launcher and self.is_alive:
            # One that is killed outright cannot give back what it holds, such as a Slurm allocation.
            self._outbox.put(None)
            self._wait(_EXIT_S if self._greeted.is_set() else 0)
        if self.is_alive and (self.launcher or host.worker_ends_its_descendants()):
            self._process.terminate()
            self._wait(_EXIT_S)
        if self.is_alive:
            host.kill_tree(self._process)
            self._wait(_KILLED_S)  # A stuck driver can hold a killed process.
        self._drained.wait(_EXIT_S)

    def kill_run(self, pid: int) -> None:
        """A pid from a launcher's side means another process here. So, on Windows, may one that has ended."""
        if not self.launcher and (self.is_alive or host.has_process_groups()):
            host.kill_group(pid)

    def _wait(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def _write(self, stream: IO[bytes], script: bytes | None) -> None:
        """On a thread, since a launcher may not read for as long as its job is queued."""

        def write(data: bytes) -> None:
            rest = memoryview(data)
            while rest:
                rest = rest[stream.write(rest) :]

        with contextlib.suppress(OSError), stream:  # A worker that is gone shows as `Exited`.
            if script:
                write(script)
                self._greeted.wait()
                write(bundle())
            while data := self._outbox.get():
                write(data)

    def _read_frames(self, stream: IO[bytes]) -> None:
        frames, heard = FrameSplitter(), b""
        with stream:
            while data := stream.read(1 << 16):
                if self.launcher and not self._greeted.is_set():
                    heard = heard[-len(GREETING) :] + data  # A login may print what it likes first.
                    if GREETING in heard:
                        self._greeted.set()
                    continue
                for frame in frames.feed(data):
                    self._messages.put(_decoded(frame))

    def _read_output(self, stream: IO[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with stream:
            while data := stream.read(1 << 16):
                text = decoder.decode(data)
                with self._output_lock:
                    self.output_tail = (self.output_tail + text)[-_TAIL:]
                    if self._on_output:
                        self._on_output(text)

    def _await_exit(self) -> None:
        code = self._process.wait()
        if host.has_process_groups():
            host.kill_group(self.pid)
        for reader in self._readers:
            reader.join(timeout=1)  # A process that left the group may hold the pipes for ever.
        self._drained.set()
        self._greeted.set()
        self._outbox.put(None)
        self._messages.put(Exited(code))


def _decoded(frame: bytes) -> Message:
    """An error must not end the reader, or the run would wait for its time limit."""
    try:
        return decode(frame, partial(msgpack.unpackb, unicode_errors="surrogatepass"))
    except Exception as error:
        return Aborted(fault_log.failure_of(error))
