"""Proof that this user asked for a run. A cache may come with a workspace, so its word is not enough."""

from __future__ import annotations

import hmac
import logging
import secrets
from functools import cache

import platformdirs

from qdqlint.source.files import write_atomically

_KEY_BYTES = 32

log = logging.getLogger(__name__)


def consent_to(run: str) -> str:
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
