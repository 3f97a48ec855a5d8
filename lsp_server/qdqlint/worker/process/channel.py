"""The worker's connection to its session, which the script can neither read nor write."""

from __future__ import annotations

import io
import os
import sys
import threading
from collections import deque
from functools import partial
from types import ModuleType

from qdqlint.report.messages import FrameSplitter, Message, decode, encode


class Channel:
    """Sends and receives messages over two file descriptors."""

    def __init__(self, incoming: int, outgoing: int, msgpack: ModuleType) -> None:
        self.incoming = incoming
        self.outgoing = outgoing
        self.msgpack = msgpack
        self._unpack = partial(msgpack.unpackb, unicode_errors="surrogatepass")  # As in file names.
        self._frames = FrameSplitter()
        self._received: deque[bytes] = deque()
        self._sending = threading.Lock()

    @staticmethod
    def from_standard_streams(msgpack: ModuleType) -> Channel:
        """Takes stdin and stdout for itself. The script reads nothing, and prints to stderr."""
        channel = Channel(os.dup(0), os.dup(1), msgpack)
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        for stream in (sys.stdout, sys.stderr):  # The session reads UTF-8, whatever the system's code page.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        return channel

    @staticmethod
    def from_socket(descriptor: int, msgpack: ModuleType) -> Channel:
        return Channel(descriptor, os.dup(descriptor), msgpack)

    @property
    def has_message(self) -> bool:
        return bool(self._received)

    def receive(self) -> Message | None:
        """None once the other end is gone."""
        while not self._received:
            if not (data := os.read(self.incoming, 1 << 16)):
                return None
            self._received.extend(self._frames.feed(data))
        return decode(self._received.popleft(), self._unpack)

    def receive_ready(self) -> list[Message | None]:
        """What one read completes, for a caller that has seen that it will not block."""
        try:
            data = os.read(self.incoming, 1 << 16)
        except ConnectionError:
            return [None]
        return [decode(frame, self._unpack) for frame in self._frames.feed(data)] if data else [None]

    def send(self, message: Message) -> None:
        self.write(encode(message, self.msgpack.Packer(unicode_errors="surrogatepass").pack))

    def write(self, data: bytes) -> None:
        with self._sending:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self.outgoing, rest) :]

    def close(self) -> None:
        os.close(self.incoming)
        os.close(self.outgoing)
