"""Puts the features together."""

from __future__ import annotations

import logging
import sys
from typing import cast

from qdqlint.server import (
    code_actions,
    code_lens,
    commands,
    completion,
    definition,
    hover,
    inlay_hints,
    lifecycle,
    watching,
)
from qdqlint.server.protocol import Protocol
from qdqlint.server.server import Server
from qdqlint.server.transport import listen


def create() -> Server:
    server = Server()
    for feature in (
        lifecycle,
        watching,
        commands,
        hover,
        code_actions,
        code_lens,
        inlay_hints,
        definition,
        completion,
    ):
        feature.register(server)
    return server


def serve() -> None:
    # pygls warns of each cancellation that comes too late, and editors show that among the script's output.
    logging.getLogger("pygls").setLevel(logging.ERROR)
    server = create()
    try:
        listen(server)
    finally:
        server.runner.cancel_all()
        server.scripts.workers.close()
    if not cast(Protocol, server.protocol).was_shut_down:
        sys.exit(1)  # As the specification asks.
