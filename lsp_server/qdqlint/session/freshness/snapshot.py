"""The names, sizes, times and link targets of the files in a folder, at one moment."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice

from qdqlint.report.stamps import link_stamp, status_stamp

MOST_ENTRIES = 10_000

Filter = Callable[[str, bool], bool]
"""Gets a path and whether it is a folder, and says whether to leave it out."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A stamp for each file below `root`, by its path from there."""

    root: str = ""
    stamps: dict[str, str] = field(default_factory=dict)
    unscanned: tuple[str, ...] = ()
    """The folders that there was no time for. Their stamps show only that a name came or went."""

    @staticmethod
    def take(root: str, leaves_out: Filter, unscanned: Collection[str] | None = None) -> Snapshot:
        """Shallow folders first. With an earlier snapshot's `unscanned`, it covers what that one did."""
        stamps: dict[str, str] = {}
        skipped = []
        room = MOST_ENTRIES if unscanned is None else 2 * MOST_ENTRIES
        folders, entered = deque([""]), {root}
        while folders:
            folder = folders.popleft()
            entries = None if folder in (unscanned or ()) else _entries(os.path.join(root, folder), room)
            if entries is None:
                skipped.append(folder)
                stamps[folder] = _stamp(os.path.join(root, folder))
                continue
            room -= len(entries)
            for entry in entries:
                name, is_folder = os.path.join(folder, entry.name), os.path.isdir(entry)
                is_kept = not leaves_out(entry.path, is_folder)
                if entry.is_symlink():  # Where it leads may matter, whatever its name.
                    stamps[name] = f"-> {link_stamp(entry.path)}"
                if is_kept and not is_folder:
                    stamps[name] = stamps.get(name, "") + _stamp(entry.path)
                elif is_kept and (not entry.is_symlink() or _is_new(entry.path, entered)):
                    folders.append(name)
        return Snapshot(root, stamps, tuple(skipped))

    def again(self, leaves_out: Filter) -> Snapshot:
        return Snapshot.take(self.root, leaves_out, frozenset(self.unscanned))

    def differences(self, other: Snapshot) -> list[str]:
        """The names that were added, removed or changed."""
        return sorted({name for name, _ in self.stamps.items() ^ other.stamps.items()})

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))


def _entries(folder: str, most: int) -> list[os.DirEntry[str]] | None:
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, most + 1))
    except OSError:  # The script could not list it either.
        return []
    return sorted(entries, key=lambda entry: entry.name) if len(entries) <= most else None


def _stamp(path: str) -> str:
    try:
        return status_stamp(os.stat(path))
    except OSError:
        return "unreadable"


def _is_new(link: str, entered: set[str]) -> bool:
    """Whether a link leads to a folder that no other way leads to, and that does not hold the link."""
    target = os.path.join(os.path.realpath(link), "")
    known = [os.path.join(folder, "") for folder in entered]
    if any(target.startswith(folder) or folder.startswith(target) for folder in known):
        return False
    entered.add(target)
    return True
