"""What a session and its worker say to each other: length-prefixed msgpack frames."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from qdqlint.report.lowering import Tolerance
from qdqlint.report.plain import from_plain, to_plain
from qdqlint.report.run import Failure, Report

Until = Literal["convert", "lowered", "end"]
Depth = Literal["output", "layers", "candidates"]


@dataclass(frozen=True, slots=True)
class Measuring:
    """The settings that change what is measured. Functions are named as `/path/file.py:function`."""

    batches: int = 8
    """0 for all of them."""
    inputs: str | None = None
    metric: str | None = None
    candidates: str | None = None
    loss: str | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)


@dataclass(frozen=True, slots=True)
class Milestone:
    """The point at which a run had given us everything that we use."""

    conversions: int = 0
    inputs: int = 0
    """Inputs kept for the comparison after they were given to a quantized model."""
    elapsed_s: float = 0.0
    written: str | None = None
    """A file in the project that the script had written by then."""
    lowerings: int = 0
    """Calls that took a program a stage further, from `to_edge` to `to_executorch`."""


@dataclass(frozen=True, slots=True)
class Request:
    script: str
    cwd: str
    project: str
    module: str | None = None
    args: tuple[str, ...] = ()
    measuring: Measuring = field(default_factory=Measuring)
    depth: Depth = "candidates"
    until: Until = "end"
    stop_at: Milestone | None = None
    """Set for a run that we start ourselves."""
    overlay: dict[str, str] = field(default_factory=dict)
    """Text that stands in for user files."""
    seed: int = 0
    """Where the script sets none. A trial reuses the seed of the run that it is compared with."""
    timeout_s: float = 3600.0
    memory_limit_mb: int | None = None
    warm: bool = False
    preload: tuple[str, ...] = ()
    dump_dir: str | None = None
    """Where the artifacts of each lowering are written, as an absolute path."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """What a run depended on, apart from the text of the user's files."""

    files: dict[str, str] = field(default_factory=dict)
    """The stamps of data files and folders."""
    environment: dict[str, str] = field(default_factory=dict)
    """Digests of the variables that user code read."""
    libraries: tuple[str, ...] = ()
    """The modules worth importing ahead of the next run."""
    milestone: Milestone = field(default_factory=Milestone)
    blocked_write: str | None = None
    """The file whose writing ended a run that we started, short of its milestone."""


@dataclass(frozen=True, slots=True)
class Started:
    pid: int


@dataclass(frozen=True, slots=True)
class Progress:
    message: str
    fraction: float | None = None


@dataclass(frozen=True, slots=True)
class Results:
    report: Report
    receipt: Receipt
    final: bool = False


@dataclass(frozen=True, slots=True)
class NeedsColdStart:
    """The libraries that a warm worker holds are not what this script would import."""

    reason: str


@dataclass(frozen=True, slots=True)
class Aborted:
    """The worker hit a limit, and is about to end itself."""

    failure: Failure


@dataclass(frozen=True, slots=True)
class Cancel:
    pass


@dataclass(frozen=True, slots=True)
class Exited:
    code: int
    """Negative for a signal."""


Message = Request | Started | Progress | Results | NeedsColdStart | Aborted | Cancel | Exited

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in Message.__args__}
_HEADER = struct.Struct(">4sI")
_MAGIC = b"QDQ1"


def encode(message: Message, pack: Callable[[Any], bytes]) -> bytes:
    body = pack([type(message).__name__, to_plain(message)])
    return _HEADER.pack(_MAGIC, len(body)) + body


def decode(frame: bytes, unpack: Callable[[bytes], Any]) -> Message:
    name, data = unpack(frame[_HEADER.size :])
    message: Message = from_plain(_CLASSES[name], data)
    return message


class Frames:
    """Cuts a byte stream into whole frames, past whatever the interpreter printed while it started."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        frames = []
        while (start := self._buffer.find(_MAGIC)) >= 0 and len(self._buffer) >= start + _HEADER.size:
            end = start + _HEADER.size + _HEADER.unpack_from(self._buffer, start)[1]
            if len(self._buffer) < end:
                break
            frames.append(bytes(self._buffer[start:end]))
            del self._buffer[:end]
        return frames
