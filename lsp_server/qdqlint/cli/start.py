"""Where the `qdqlint` process starts. Importing and exiting take most of a `check` from the cache."""

from __future__ import annotations

import gc


def start() -> int:
    """Modules live to the end, so the cycle collector need not visit them, nor anything at the exit."""
    gc.disable()
    from qdqlint.cli.main import main

    gc.freeze()
    gc.enable()
    status = main()
    gc.freeze()
    return status
