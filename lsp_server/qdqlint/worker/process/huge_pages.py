"""Has torch ask Linux for huge pages, as NumPy does by default."""

from __future__ import annotations

import os
from pathlib import Path

_VARIABLE = "THP_MEM_ALLOC_ENABLE"


def prefer_huge_pages() -> None:
    """Before torch is imported. A large tensor then takes one page fault in place of 512."""
    if _VARIABLE not in os.environ and _are_given_on_request():
        os.putenv(_VARIABLE, "1")  # Not in `os.environ`, which the script should find as the user left it.


def _are_given_on_request() -> bool:
    try:
        return b"[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_bytes()
    except OSError:  # The system has none.
        return False
