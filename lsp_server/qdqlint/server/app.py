"""Puts the features together."""

from __future__ import annotations

from qdqlint.server import code_actions, code_lens, commands, hover, lifecycle
from qdqlint.server.server import Server


def create() -> Server:
    server = Server()
    for feature in (lifecycle, commands, hover, code_actions, code_lens):
        feature.register(server)
    return server


def serve() -> None:
    server = create()
    try:
        server.start_io()
    finally:
        server.runner.cancel_all()
        server.scripts.workers.close()
