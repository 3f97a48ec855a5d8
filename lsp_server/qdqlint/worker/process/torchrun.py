"""Starts one worker for each rank through torchrun, and relays between them and the session."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from types import ModuleType

from qdqlint.report.messages import Cancel, Exited, Request, Started
from qdqlint.worker.process.channel import Channel
from qdqlint.worker.process.host import die_with_parent

_GRACE_S = 2.0


@dataclass(frozen=True)
class WorkerCommand:
    """How to start another worker like this one. The path of its socket is the last argument."""

    arguments: tuple[str, ...]
    preamble: bytes = b""
    """What it reads before its first request."""


def connect(address: str, msgpack: ModuleType) -> Channel:
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    return Channel.from_socket(line.detach(), msgpack)


def run_ranks(request: Request, session: Channel, command: WorkerCommand) -> int:
    """Returns the exit status of the leading rank, or torchrun's if that never ran."""
    assert request.torchrun is not None
    ranks: list[Channel] = []
    # Only the user can enter this folder, and so reach the socket.
    with tempfile.TemporaryDirectory(prefix="qdqlint-") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := os.path.join(folder, "ranks"))
        server.listen(128)
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--log-dir={folder}", *request.torchrun]
        agent = subprocess.Popen(
            [*torchrun, "--no-python", sys.executable, *command.arguments, address],
            cwd=request.cwd,
            preexec_fn=die_with_parent,
        )
        try:
            return _relay(request, session, command, server, agent, ranks)
        finally:
            _cancel(ranks)
            agent.kill()
            agent.wait()


def _relay(
    request: Request,
    session: Channel,
    command: WorkerCommand,
    server: socket.socket,
    agent: subprocess.Popen[bytes],
    ranks: list[Channel],
) -> int:
    """The ranks agree on their results, so only the first on this machine is listened to."""
    leader: Channel | None = None
    code: int | None = None
    while code is None or ranks:
        lines = [session.incoming, server.fileno(), *(rank.incoming for rank in ranks)]
        ready = select.select(lines, [], [], 0.05)[0]
        if session.has_message or session.incoming in ready or (not ready and agent.poll() is not None):
            return (agent.returncode or 0) if code is None else code
        if server.fileno() in ready:
            ranks.append(rank := Channel.from_socket(server.accept()[0].detach(), session.msgpack))
            rank.write(command.preamble)
            rank.send(dataclasses.replace(request, torchrun=None, is_rank=True))
        for rank in [each for each in ranks if each.incoming in ready]:
            for message in rank.receive_ready():
                if message is None or isinstance(message, Exited):
                    if rank is leader:
                        code = message.code if message else 1
                    ranks.remove(rank)
                    rank.close()
                    break
                if isinstance(message, Started) and message.leads:
                    leader = rank
                if rank is leader:
                    session.send(message)
    return code


def _cancel(ranks: list[Channel]) -> None:
    """torchrun gives each rank a session of its own, so each has to end its own process group."""
    for rank in ranks:
        with contextlib.suppress(OSError):
            rank.send(Cancel())
    deadline = time.monotonic() + _GRACE_S
    for rank in ranks:
        while select.select([rank.incoming], [], [], max(0.0, deadline - time.monotonic()))[0]:
            if any(message is None or isinstance(message, Exited) for message in rank.receive_ready()):
                break
        rank.close()
