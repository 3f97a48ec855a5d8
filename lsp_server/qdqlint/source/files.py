"""Reads and writes Python files in their own encoding."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import tokenize
from pathlib import Path


def read_source(path: str) -> str | None:
    """With its line ends as they are. None for a file that is gone or is no Python text."""
    try:
        data = Path(path).read_bytes()
        return data.decode(_encoding(data))
    except (OSError, SyntaxError, ValueError, LookupError):
        return None


def write_source(path: str, text: str) -> None:
    write_atomically(Path(path), text.encode(_encoding(Path(path).read_bytes())))


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def _encoding(data: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(data).readline)[0]
