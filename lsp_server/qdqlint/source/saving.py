"""Edits as bytes: written to all of their files or to none, or as a patch."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qdqlint.source.edits import FileEdit
from qdqlint.source.files import encoding_of, read_source, staged


class NotSavedError(Exception):
    """No file was changed. The message names the file that could not be, and the reason."""


@dataclass(frozen=True, slots=True)
class _Change:
    path: Path
    before: bytes | None
    """None for a new file."""
    after: bytes


def save(edits: Sequence[FileEdit]) -> None:
    """All that takes room on the disk, the way back included, happens before the first file changes."""
    changes = [_encoded(edit) for edit in edits]
    with contextlib.ExitStack() as temporaries, contextlib.ExitStack() as undo:
        ready = []
        for change in changes:
            with _naming(change.path):
                if change.before is None:
                    _create(change, undo)
                    continue
                if not (os.access(change.path, os.W_OK) and change.path.stat().st_mode & stat.S_IWUSR):
                    raise NotSavedError(f"{change.path} is read-only")
                versions = (staged(change.path, data, durable=True) for data in (change.after, change.before))
                ready.append((change, [temporaries.enter_context(each) for each in versions]))
        for change, (new, old) in ready:
            with _naming(change.path):
                if change.path.read_bytes() != change.before:
                    raise _changed(change.path)
                os.replace(new, change.path)
            undo.callback(os.replace, old, change.path)
        undo.pop_all()


def _create(change: _Change, undo: contextlib.ExitStack) -> None:
    with change.path.open("xb") as file:
        undo.callback(change.path.unlink)
        file.write(change.after)
        file.flush()
        os.fsync(file.fileno())


def patch(edit: FileEdit) -> bytes:
    """For `git apply` and `patch -p1` in the working directory, so in the file's own encoding."""
    change = _encoded(edit)
    before, after = (io.BytesIO(data).readlines() for data in (change.before or b"", change.after))
    name = os.fsencode(os.path.relpath(change.path).replace(os.sep, "/"))
    old_label = b"/dev/null" if edit.is_new else _label(b"a/" + name)
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, old_label, _label(b"b/" + name))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _label(name: bytes) -> bytes:
    """As git writes it: a tab ends a name that has spaces, and stranger ones are quoted."""
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda match: b"\\%03o" % ord(match[0]), name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)


def _encoded(edit: FileEdit) -> _Change:
    path = Path(edit.path).resolve()
    if edit.is_new:
        if os.path.lexists(edit.path):
            raise NotSavedError(f"{edit.path} was created after the edit was worked out")
        return _Change(path, None, edit.after.encode())
    if read_source(str(path)) != edit.before:
        raise _changed(path)
    with _naming(path):
        before = path.read_bytes()
    encoding = encoding_of(before)
    try:
        # Some encodings can write one character in two ways.
        if edit.before.encode(encoding) != before:
            raise NotSavedError(f"{path} would change outside the edit if it were saved as {encoding}")
        return _Change(path, before, edit.after.encode(encoding))
    except UnicodeEncodeError as error:
        raise NotSavedError(f"{path} is in {encoding}, which has no {error.object[error.start]!r}") from None


def _changed(path: Path) -> NotSavedError:
    return NotSavedError(f"{path} changed after the edit was worked out")


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NotSavedError(f"{path} could not be written ({error.strerror})") from None
