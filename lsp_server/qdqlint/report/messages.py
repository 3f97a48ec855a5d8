"""What a session and its worker say to each other: length-prefixed msgpack frames."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from qdqlint.report.conversion import Failure, Report
from qdqlint.report.lowering import Tolerance
from qdqlint.report.serialization import from_plain, to_plain
from qdqlint.report.size_limits import MOST_MESSAGE_BYTES, too_large

Until = Literal["convert", "lowered", "end"]
Depth = Literal["output", "layers", "candidates"]
Measure = Literal["local", "propagated", "weight", "impact"]
MEASURES: tuple[Measure, ...] = ("local", "propagated", "weight", "impact")
ALLOW_WRITES = "`--allow-writes`, or the `allow-writes` setting, lets qdqlint's own runs write your files"


@dataclass(frozen=True, slots=True)
class MeasureSettings:
    """The settings that change what is measured. Functions are named as `/path/file.py:function`."""

    batches: int = 8
    """0 for all of them."""
    inputs: str | None = None
    metric: str | None = None
    candidates: str | None = None
    loss: str | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    measures: tuple[Measure, ...] = MEASURES
    weight_formats: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Milestone:
    """The point at which a run had given us everything that we use."""

    conversions: int = 0
    inputs: int = 0
    """Inputs kept for the comparison after they were given to a quantized model."""
    elapsed_s: float = 0.0
    written: str | None = None
    """Only in records of 0.1.0, like `writes` and `saved_later`."""
    lowerings: int = 0
    """Calls that took a program a stage further, from `to_edge` to `to_executorch`."""
    ranks: tuple[tuple[int, int, int], ...] = ()
    """Under torchrun, each rank's own conversions, inputs and lowerings."""
    programs: tuple[str, ...] = ()
    """Those that the script's own code had started by then."""
    writes: int = 0
    saved_later: tuple[str, ...] = ()
    uses: int = 0
    """Calls, switches, saves and loads of converted models, up to the last that found one changed."""
    uses_by_rank: tuple[int, ...] = ()

    def of_rank(self, rank: int) -> Milestone:
        if rank >= len(self.ranks):
            return self
        conversions, inputs, lowerings = self.ranks[rank]
        uses = self.uses_by_rank[rank] if rank < len(self.uses_by_rank) else self.uses
        own = replace(self, conversions=conversions, inputs=inputs, lowerings=lowerings, uses=uses)
        return replace(own, ranks=(), uses_by_rank=())


@dataclass(frozen=True, slots=True)
class ImportSetup:
    """What a run showed about whether the script's libraries may be imported ahead of it."""

    files: tuple[str, ...] = ()
    """The user files that ran before its first conversion."""
    steers_imports: bool = False
    """Whether it changed the environment or the import path in a way that a library may notice."""


@dataclass(frozen=True, slots=True)
class Writes:
    """The real paths that a run changed through calls that we can redirect."""

    written: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    """Files or whole folders, like `renamed_to`."""
    renamed_to: tuple[str, ...] = ()

    @property
    def paths(self) -> frozenset[str]:
        return frozenset((*self.written, *self.removed, *self.renamed_to))


@dataclass(frozen=True, slots=True)
class Allowlist:
    """The libraries and programs that the user's own run used.

    On a system that cannot refuse writes, a run that qdqlint starts may use no others.
    """

    libraries: tuple[str, ...] = ()
    """Those that the user's code imports, and whose native code may write."""
    programs: tuple[str, ...] = ()
    unredirectable_write: str | None = None
    """A file that the run changed by other means than we can redirect."""


@dataclass(frozen=True, slots=True)
class Request:
    """Asks a worker to run a script. It is the first message of each run."""

    script: str
    cwd: str
    project: str
    module: str | None = None
    args: tuple[str, ...] = ()
    measuring: MeasureSettings = field(default_factory=MeasureSettings)
    depth: Depth = "candidates"
    until: Until = "end"
    stop_at: Milestone | None = None
    """Set for a run that we start ourselves."""
    is_protected: bool = False
    """Whether the run must change no file of the user's."""
    scratch: str | None = None
    precedent: Allowlist = field(default_factory=Allowlist)
    """What the user's own run used."""
    edited_sources: dict[str, str] = field(default_factory=dict)
    """Text that stands in for user files."""
    seed: int = 0
    """Where the script sets none. A trial reuses the seed of the run that it is compared with."""
    timeout_s: float = 3600.0
    memory_limit_mb: int | None = None
    warm: bool = False
    preload: tuple[str, ...] = ()
    earlier_setup: ImportSetup | None = None
    dump_dir: str | None = None
    """Where the artifacts of each lowering are written, as an absolute path."""
    idle_s: float = 600.0
    """How long the worker waits for another request."""
    is_remote: bool = False
    """Whether the session can neither signal this worker nor see its files."""
    folders: tuple[str, ...] = ()
    """Those whose real paths the session needs to know."""
    torchrun: tuple[str, ...] | None = None
    """The arguments with which to start the ranks."""
    is_rank: bool = False
    """Whether torchrun has started this worker, or its session."""
    token_batches: tuple[str, ...] = ()
    """For a trial, those of the run that it is compared with. They take the place of the script's."""

    @property
    def is_supervised(self) -> bool:
        """Whether the script runs in a child of the worker, which ends it and says how it ended."""
        return self.warm or self.is_remote or self.is_rank or self.torchrun is not None


@dataclass(frozen=True, slots=True)
class RunMetadata:
    """What a run depended on, apart from the text of the user's files."""

    files: dict[str, str] = field(default_factory=dict)
    """The stamps of data files and folders."""
    environment: dict[str, str] = field(default_factory=dict)
    """Digests of the variables that user code read."""
    libraries: tuple[str, ...] = ()
    """The modules worth importing ahead of the next run."""
    milestone: Milestone = field(default_factory=Milestone)
    blocked_write: str | None = None
    """Only in records of 0.1.0."""
    links: dict[str, str] = field(default_factory=dict)
    """Where the links that were followed led."""
    writes: Writes = field(default_factory=Writes)
    precedent: Allowlist | None = None
    """What an unprotected run used, if the system cannot refuse writes."""
    setup: ImportSetup | None = None
    token_batches: tuple[str, ...] = ()
    """What the script gave its one quantized model, as JSON, if that was tokens."""


@dataclass(frozen=True, slots=True)
class Started:
    """The worker is about to run the script."""

    pid: int
    """On the worker's machine."""
    real_folders: tuple[str, ...] = ()
    leads: bool = True
    """False for all ranks but the first on a machine."""


@dataclass(frozen=True, slots=True)
class Progress:
    """What the worker is doing, and how much of that is done."""

    message: str
    fraction: float | None = None


@dataclass(frozen=True, slots=True)
class Results:
    """The report so far. Each one replaces the one before."""

    report: Report
    metadata: RunMetadata
    final: bool = False


@dataclass(frozen=True, slots=True)
class NeedsColdStart:
    """The libraries that a warm worker holds are not what this script would import."""

    reason: str
    is_outdated: bool = False
    """Whether a new warm worker would do."""
    is_worker_kept: bool = False
    """Whether the reason lies in the user's code alone. `Exited` then follows, and the worker stays."""


@dataclass(frozen=True, slots=True)
class Aborted:
    """The worker hit a limit, and is about to end itself."""

    failure: Failure


@dataclass(frozen=True, slots=True)
class Cancel:
    """Asks a worker to end its run at once."""


@dataclass(frozen=True, slots=True)
class Exited:
    """The run's process has ended. It is the last message of a supervised run."""

    code: int
    """Negative for a signal."""


Message = Request | Started | Progress | Results | NeedsColdStart | Aborted | Cancel | Exited

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in Message.__args__}
_HEADER = struct.Struct(">4sI")
_MAGIC = b"QDQ1"
_LINE_END = b"\n"
"""srun passes on whole lines only. It is part of the frame, since a byte left unread would cancel a run."""


def encode(message: Message, pack: Callable[[Any], bytes]) -> bytes:
    body = pack([type(message).__name__, to_plain(message)])
    if len(body) <= MOST_MESSAGE_BYTES:
        return _HEADER.pack(_MAGIC, len(body)) + body + _LINE_END
    if not isinstance(message, Results):
        raise ValueError(too_large("A message", len(body), MOST_MESSAGE_BYTES))
    reason = f"{too_large('The report', len(body), MOST_MESSAGE_BYTES)} Convert fewer models in one run."
    report = Report(message.report.script, failure=Failure("environment", reason))
    return encode(Results(report, RunMetadata(), message.final), pack)


def decode(frame: bytes, unpack: Callable[[bytes], Any]) -> Message:
    name, data = unpack(frame[_HEADER.size : -len(_LINE_END)])
    message: Message = from_plain(_CLASSES[name], data)
    return message


class FrameSplitter:
    """Cuts a byte stream into whole frames, past whatever the interpreter printed while it started."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        frames = []
        while (start := self._buffer.find(_MAGIC)) >= 0 and len(self._buffer) >= start + _HEADER.size:
            size = _HEADER.unpack_from(self._buffer, start)[1]
            if size > MOST_MESSAGE_BYTES:  # Printed text that happens to have the magic in it.
                del self._buffer[: start + len(_MAGIC)]
                continue
            end = start + _HEADER.size + size + len(_LINE_END)
            if len(self._buffer) < end:
                break
            frames.append(bytes(self._buffer[start:end]))
            del self._buffer[:end]
        if start < 0:
            del self._buffer[: -len(_MAGIC)]
        return frames
