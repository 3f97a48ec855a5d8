"""Local copies of the files that ran on a launcher's side, and whether ours differ from them."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from qdqlint.report import Report
from qdqlint.report.stamps import digest
from qdqlint.session.remote.launcher import launcher_of
from qdqlint.session.remote.paths import PathTranslation
from qdqlint.settings import Settings
from qdqlint.source.files import read_source, write_atomically
from qdqlint.source.yaml_source import source_of

log = logging.getLogger(__name__)


def with_copies(report: Report, settings: Settings, folder: Path) -> Report:
    """A file that this machine lacks gets a read-only copy in `folder`, so that its findings have a place."""
    launcher, copies = launcher_of(settings), {}
    for path, text in report.sources.items():
        if launcher and not os.path.isfile(path):
            copy = folder / digest(str(launcher))[:12] / digest(path)[:12] / os.path.basename(path)
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                if copy.is_symlink():  # It would be written through.
                    copy.unlink()
                write_atomically(copy, text.encode("utf-8", "replace"))
                copy.chmod(0o400)
            except OSError as error:
                log.warning("%s could not be copied to %s: %s", path, copy, error.strerror)
            else:
                copies[path] = str(copy.resolve())
    return PathTranslation(copies.items(), (os.sep, os.sep)).data(report) if copies else report


def differing(report: Report) -> list[str]:
    return [
        path
        for path, text in report.sources.items()
        if (here := read_source(path)) is not None
        and source_of(path, here).meaning != source_of(path, text).meaning
    ]
