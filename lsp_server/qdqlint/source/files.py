"""Reads Python files in their own encoding, and replaces files whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import tokenize
from collections.abc import Iterator
from pathlib import Path

from qdqlint.report.size_limits import MOST_SOURCE_BYTES


def read_source(path: str) -> str | None:
    """With its line ends as they are. None for a file that is gone, too large, or no Python text."""
    try:
        if os.path.getsize(path) > MOST_SOURCE_BYTES:
            return None
        data = Path(path).read_bytes()
        return data.decode(encoding_of(data))
    except (OSError, SyntaxError, ValueError, LookupError):
        return None


def encoding_of(data: bytes) -> str:
    return tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)[0]


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    with staged(path, data) as temporary:
        os.replace(temporary, path)


@contextlib.contextmanager
def staged(path: Path, data: bytes, durable: bool = False) -> Iterator[str]:
    """A file beside `path` that is ready to take its place, and is removed if it does not."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:48]}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:  # Some file systems say only now that they are full.
                file.flush()
                os.fsync(descriptor)
        with contextlib.suppress(FileNotFoundError):
            _copy_permissions(path.stat(), temporary)
        yield temporary
    finally:
        Path(temporary).unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Only root may give a file away, as in a container it has to.
            os.chown(path, status.st_uid, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode))
