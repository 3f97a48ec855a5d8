"""Runs native code in a child process, so that its crash is a finding and not the end of the run."""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import IO, NoReturn, TypeVar

import torch

from qdqlint.report.crashes import signal_name
from qdqlint.worker.process import host

T = TypeVar("T")
_LONGEST_MESSAGE = 400


class UnavailableError(Exception):
    """A tool that the work needs is not installed. The message names it."""


class NativeError(Exception):
    """Work that was run by `isolated` raised or crashed."""


def summary(error: BaseException) -> str:
    message = str(error).strip().partition("\nWhile executing")[0]
    return f"{type(error).__name__}: {' '.join(message.split())[:_LONGEST_MESSAGE]}".removesuffix(": ")


def isolated(work: Callable[[], T]) -> T:
    """What `work` prints, imports or patches stays in the child, on systems where a fork is safe."""
    if not host.can_fork_with_libraries():
        outcome = _outcome(work)
    else:
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
            sys.stdout.flush()
            sys.stderr.flush()
            pid = os.fork()
            if pid == 0:
                _serve(work, answer, log)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            answer.seek(0)
            ending = f"it crashed with {signal_name(-code)}" if code < 0 else f"it exited with status {code}"
            outcome = NativeError(ending) if code else pickle.load(answer)
            if isinstance(outcome, NativeError) and (line := _first_error_line(log)):
                outcome = NativeError(f"{outcome} ({line})")
    if isinstance(outcome, NativeError | UnavailableError):
        raise outcome
    return outcome


def _outcome(work: Callable[[], T]) -> T | NativeError | UnavailableError:
    try:
        return work()
    except (NativeError, UnavailableError) as error:
        return error
    except (Exception, SystemExit) as error:
        return NativeError(summary(error))


def _serve(work: Callable[[], T], answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    code = 1
    try:
        host.die_with_parent()
        faulthandler.disable()  # Its traceback would be taken for a crash of the script.
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them.
        pickle.dump(_outcome(work), answer)
        answer.flush()
        code = 0
    finally:
        os._exit(code)


def _first_error_line(log: IO[bytes]) -> str | None:
    """Native code gives its reason in its log, and only a number to Python."""
    log.seek(0)
    lines = (" ".join(line.split()) for line in log.read().decode(errors="replace").splitlines())
    words = ("error", "fail", "missing", "not found")
    return next(
        (line[:_LONGEST_MESSAGE] for line in lines if any(word in line.lower() for word in words)), None
    )
