"""Explain a diagnostic code."""

from __future__ import annotations

import argparse

from qdqlint.rules import RULES, manual


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", choices=RULES, metavar="CODE", help="by default, all of them")


def run(options: argparse.Namespace) -> int:
    codes = [options.code] if options.code else RULES
    print("\n\n".join(f"## `{code}`\n\n{manual(code)}" for code in codes))
    return 0
