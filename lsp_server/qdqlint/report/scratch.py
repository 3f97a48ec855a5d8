"""The folder that takes all that a protected run writes, and is thrown away after it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator

from qdqlint.report.messages import Request
from qdqlint.report.temp_folders import is_in_memory, temp_folders
from qdqlint.report.yaml_text import is_yaml

SCRATCH_PREFIX = "qdqlint-run-"


@contextlib.contextmanager
def with_scratch(request: Request) -> Iterator[Request]:
    """The session and the worker both enter this, so the folder goes even if one of them is killed.

    Ranks use their starter's, so that one reads what another has saved.
    """
    has_edited_files = any(map(is_yaml, request.edited_sources))
    if not (request.is_protected or has_edited_files) or request.is_rank:
        yield request
        return
    on_disk = (each for each in temp_folders() if not is_in_memory(each) and os.access(each, os.W_OK))
    folder = request.scratch or os.path.realpath(
        tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=next(on_disk, None))
    )
    pid = os.getpid()
    try:
        yield dataclasses.replace(request, scratch=folder)
    finally:
        if os.getpid() == pid:
            _remove(folder)


def _remove(folder: str) -> None:
    for parent, folders, files in os.walk(folder):
        # The script may have made some read-only. Links lead to the user's files, and are left alone.
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
