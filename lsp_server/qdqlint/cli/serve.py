"""Start the language server on stdio."""

from __future__ import annotations

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="accepted for clients that always pass it")


def run(options: argparse.Namespace) -> int:
    from qdqlint.server.stdio import serve  # Importing pygls takes longer than a `check` from the cache.

    serve()
    return 0
