"""Show a model's steps, and the operators, dtypes and delegation at each stage of its ExecuTorch lowering."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from qdqlint.cli import running
from qdqlint.cli.formats import json_format
from qdqlint.printable import printable
from qdqlint.report.json_form import SCHEMA
from qdqlint.rules.wording import counted

_NO_LOWERING = (
    "the script lowers no model: it calls neither `to_edge` nor `to_edge_transform_and_lower`. "
    "`qdqlint check` reports on its quantization."
)


def configure(parser: argparse.ArgumentParser) -> None:
    running.add_script_arguments(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--dump",
        type=Path,
        metavar="DIR",
        help="run the script anew, and write its graphs, TOSA, Vela's command stream and the .pte here",
    )


def run(options: argparse.Namespace) -> int:
    with running.open_session(options) as session:
        if options.dump:
            _make_folder(options.dump)
        cached = running.bring_up_to_date(session, options)
        view = running.view_of(session)
    report = view.report
    if options.format == "json":
        document = {"schema": SCHEMA, "script": report.script, "cached": cached}
        print(json.dumps(document | {"lowerings": json_format.lowerings(view)}, allow_nan=False))
    else:
        from qdqlint.cli.formats import text_tables  # The server starts through here too, and has no rich.

        text_tables.show(report)
    if options.dump and report.lowerings:
        written = sum(len(lowering.artifacts) for lowering in report.lowerings)
        print(f"Wrote {counted(written, 'file')} under {options.dump}.", file=sys.stderr)
    if failure := report.failure:
        place = f"{failure.location.path}:{failure.location.line}: " if failure.location else ""
        raise running.UsageError(printable(place + failure.message))
    if not report.lowerings:
        raise running.UsageError(_NO_LOWERING)
    return running.CLEAN


def _make_folder(path: Path) -> None:
    """Before the run, which may take an hour."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise running.UsageError(f"cannot dump into {path}: {reason}") from None
    if not os.access(path, os.W_OK):
        raise running.UsageError(f"cannot dump into {path}: it is not writable")
