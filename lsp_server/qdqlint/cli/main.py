"""Parses the arguments, and turns every failure into a message and an exit status."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from qdqlint import __version__
from qdqlint.cli import check, fix, inspect, report, rule, serve
from qdqlint.cli.running import CANNOT_ANALYZE, INTERRUPTED, UsageError
from qdqlint.session.fault_log import own_fault
from qdqlint.settings import SettingsError

_COMMANDS = {"check": check, "fix": fix, "inspect": inspect, "report": report, "rule": rule, "serve": serve}
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    options = _parser().parse_args(_joined(words[:split]))
    options.script_args = words[split + 1 :] if "--" in words else None
    _choose_encodings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = int(_COMMANDS[options.command].run(options))
        sys.stdout.flush()
        return status
    except (UsageError, SettingsError) as error:
        print(f"qdqlint: {error}", file=sys.stderr)
        return CANNOT_ANALYZE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        print(own_fault(error), file=sys.stderr)
        return CANNOT_ANALYZE


def _choose_encodings() -> None:
    """A pipe on Windows gets a code page by default, which has no arrows and may lack a source's letters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_default = not (stream.isatty() or os.environ.get("PYTHONIOENCODING"))
            stream.reconfigure(encoding="utf-8" if is_default else None, errors="backslashreplace")


def _joined(words: list[str]) -> list[str]:
    """argparse would take the value in `--torchrun --nproc-per-node=2` or `--max-size -5%` for a flag."""
    for flag in ("--torchrun", "--max-size"):
        if flag in words[:-1]:
            at = words.index(flag)
            words = [*words[:at], f"{flag}={words[at + 1]}", *words[at + 2 :]]
    return words


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qdqlint", description="Finds the layer that quantization hurts, and fixes it."
    )
    parser.add_argument("--version", action="version", version=f"qdqlint {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
