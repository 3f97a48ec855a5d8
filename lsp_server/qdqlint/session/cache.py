"""Records on disk, as msgpack. Whatever cannot be read is a miss."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import stat
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgpack
import platformdirs

from qdqlint.report import Report
from qdqlint.report.gc_pause import gc_paused
from qdqlint.report.serialization import from_plain, to_plain
from qdqlint.report.stamps import digest
from qdqlint.session.record import Record
from qdqlint.session.target import Target
from qdqlint.source.files import write_atomically

_FORMAT = 1
_KEYS = {
    "metadata": "receipt",
    "signature": "consent",
    "fingerprint": "surroundings",
    "allowlist": "precedent",
}
"""The fields of `Record` that this format stores under another name."""
_MOST_BYTES = 512 << 20
_ABANDONED_S = 3600
"""The age at which a half-written file is one whose process was killed."""

log = logging.getLogger(__name__)


def _pack(data: Any) -> bytes:
    return bytes(msgpack.packb(data, unicode_errors="surrogatepass"))


def _joined(packed: dict[str, bytes]) -> bytes:
    """A map of values that are packed already."""
    header = msgpack.Packer().pack_map_header(len(packed))
    return b"".join([header, *(part for key, value in packed.items() for part in (_pack(key), value))])


class Cache:
    """The last record and plans of each script, and an index from each user file to its scripts."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(
            os.environ.get("QDQLINT_CACHE_DIR") or platformdirs.user_cache_dir("qdqlint")
        )
        self._last_reports: dict[int, tuple[Report, bytes]] = {}

    def load(self, target: Target, args: Sequence[str]) -> Record | None:
        entry = self._entry(target, args)
        try:
            with gc_paused():
                data = self._read(entry)
                fields = {name: data[key] for name, key in _KEYS.items() if key in data}
                return from_plain(Record, data | fields) if data["entry"] == entry.name else None
        except (ValueError, TypeError, KeyError):
            return None

    def store(self, target: Target, args: Sequence[str], record: Record) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry = self._entry(target, args)
            self._write(entry, self._packed(record, entry.name))
            with contextlib.suppress(OSError):
                entry.with_suffix(".plans").unlink()
            self.note_uses(target, record.report.sources)
            self._evict()
        except OSError as error:
            log.warning("The results could not be cached in %s: %s", self.folder, error.strerror)

    def load_plans(self, target: Target, args: Sequence[str], key: str) -> Any:
        """What `store_plans` was given with this key, or else None."""
        data = self._read(self._entry(target, args).with_suffix(".plans"))
        return data.get(key) if isinstance(data, dict) else None

    def store_plans(self, target: Target, args: Sequence[str], key: str, plans: Any) -> None:
        """Beside the record, which another process may have renewed by now."""
        with contextlib.suppress(OSError):  # They are then planned anew each time.
            self._write(self._entry(target, args).with_suffix(".plans"), _pack({key: plans}))

    def note_uses(self, target: Target, paths: Iterable[str]) -> None:
        """For `scripts_using`."""
        for path in paths:
            if not target.module and target.script not in (scripts := self.scripts_using(path)):
                self._write(self._index(path), _pack([*scripts, target.script]))

    def scripts_using(self, path: str) -> list[str]:
        scripts = self._read(self._index(path))
        return [each for each in scripts if isinstance(each, str)] if isinstance(scripts, list) else []

    def _entry(self, target: Target, args: Sequence[str]) -> Path:
        return self.folder / f"{digest(repr((target.script, target.module, tuple(args))))}.record"

    def _index(self, path: str) -> Path:
        return self.folder / f"{digest(path)}.index"

    def _read(self, file: Path) -> Any:
        try:
            if not file.is_file() or file.stat().st_size > _MOST_BYTES:
                return None
            version, checksum, body = msgpack.unpackb(file.read_bytes())
            intact = version == _FORMAT and checksum == zlib.crc32(body)
            return msgpack.unpackb(body, unicode_errors="surrogatepass") if intact else None
        except (OSError, ValueError, TypeError, msgpack.UnpackException):
            return None

    @gc_paused()
    def _packed(self, record: Record, entry: str) -> bytes:
        """A record is stored again after each trial, which adds one report and changes none."""
        # A trial that was killed or ran out of time may do better another day.
        trials = {
            key: each
            for key, each in dict(record.trials).items()
            if not each.failure or each.failure.kind == "raised"
        }
        known = self._last_reports
        self._last_reports = reports = {
            id(each): known.get(id(each)) or (each, _pack(to_plain(each)))
            for each in (record.report, *trials.values())
        }
        rest = to_plain(dataclasses.replace(record, report=Report(""), trials={}))
        fields = {_KEYS.get(name, name): _pack(value) for name, value in (rest | {"entry": entry}).items()}
        fields["report"] = reports[id(record.report)][1]
        fields["trials"] = _joined({key: reports[id(each)][1] for key, each in trials.items()})
        return _joined(fields)

    def _write(self, file: Path, body: bytes) -> None:
        if file.is_symlink():  # It would be written through.
            file.unlink()
        write_atomically(file, msgpack.packb([_FORMAT, zlib.crc32(body), body]))

    def _evict(self) -> None:
        entries = []
        for file in self.folder.iterdir():
            if {".record", ".plans", ".index"}.isdisjoint(file.suffixes):
                continue
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                status = file.lstat()
                if stat.S_ISDIR(status.st_mode):
                    continue
                if file.suffix != ".tmp":
                    entries.append((status.st_mtime, status.st_size, file))
                elif time.time() - status.st_mtime > _ABANDONED_S:
                    file.unlink()
        total = 0
        for position, (_, size, file) in enumerate(sorted(entries, reverse=True)):
            total += size
            if total > _MOST_BYTES and position > 0:
                file.unlink(missing_ok=True)
