"""Whether qdqlint may run a script that the user has not just asked it to run."""

from __future__ import annotations

import hmac
import logging
import os
import secrets
from functools import cache

import platformdirs

from qdqlint.report.messages import ALLOW_WRITES
from qdqlint.session.freshness.conditions import Conditions, program_of
from qdqlint.session.record import Record
from qdqlint.session.target import Target
from qdqlint.settings import Settings
from qdqlint.source.files import write_atomically

_OTHER_PROGRAM = (
    "it has not yet run at your request with this `python`, `env`, `cwd` and `launcher`, "
    "and the functions that the settings name"
)
_QUICK_S = 60
_KEY_BYTES = 32

log = logging.getLogger(__name__)


def obstacle_to_rerun(target: Target, record: Record | None, settings: Settings, cwd: str) -> str | None:
    milestone = record and record.milestone
    if not (record and milestone) or record.signature != signature_of(target, record.conditions):
        return "it has not yet run at your request"
    if obstacle := obstacle_to_trial(record, settings, cwd):
        return obstacle
    if settings.run_on_save != "auto":
        return None if settings.run_on_save == "always" else '`run-on-save` is "never"'
    opt_in = '; set `run-on-save = "always"` to run it anyway'
    return f"it takes {milestone.elapsed_s:.0f} s{opt_in}" if milestone.elapsed_s >= _QUICK_S else None


def obstacle_to_trial(record: Record, settings: Settings, cwd: str) -> str | None:
    is_same_program = record.conditions.program == program_of(settings, cwd)
    return obstacle_to_protection(record, settings) if is_same_program else _OTHER_PROGRAM


def obstacle_to_protection(record: Record | None, settings: Settings) -> str | None:
    allowlist = record and record.allowlist
    if settings.allow_writes or not (allowlist and allowlist.unredirectable_write):
        return None
    return (
        f"it writes {os.path.basename(allowlist.unredirectable_write)} in a way that qdqlint cannot "
        f"redirect, and this system cannot refuse the write; {ALLOW_WRITES}"
    )


def signature_of(target: Target, conditions: Conditions) -> str:
    """Proof that this user asked for a run. A cache may come with a workspace, so its word is not enough."""
    run = repr((target.script, target.module, conditions.program))
    return hmac.new(_key(), run.encode("utf-8", "surrogatepass"), "sha256").hexdigest()


@cache
def _key() -> bytes:
    file, key = platformdirs.user_state_path("qdqlint") / "key", secrets.token_bytes(_KEY_BYTES)
    try:
        if file.is_file() and len(kept := file.read_bytes()) == _KEY_BYTES:
            return kept
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, key)
    except OSError as error:
        log.info("%s cannot be kept (%s), so a request to run ends with this process.", file, error.strerror)
    return key
