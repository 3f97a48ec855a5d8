"""Says why a worker ended before it was done."""

from __future__ import annotations

import os
import re
import signal

from qdqlint.report.conversion import Failure
from qdqlint.report.installed import is_installed
from qdqlint.report.location import Location

OWN_FAULT = "qdqlint failed, through no fault of the script"
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread) 0x.*$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_DUMP_START = re.compile(r"Fatal Python error|Windows fatal exception")
_NOT_FOUND = 127
_WINDOWS_ABORT = 3
_WINDOWS_EXCEPTIONS = 0x80000000
"""On Windows a crash ends a process with its exception's code, from this one up."""


def explain_exit(code: int, output: str, project: str, started: bool) -> Failure:
    if not started:
        message = f"The interpreter ended with status {code} before the script started."
        return _with_last_lines(message, output)
    # Nothing is written on other ends, so a dump would be that of a child process.
    is_abort = code == _WINDOWS_ABORT and "Fatal Python error: Aborted" in output
    is_crash = is_abort or code >= _WINDOWS_EXCEPTIONS or (code < 0 and signal_name(-code) != "SIGKILL")
    dump = _DUMP_START.split(output)[-1] if is_crash else ""
    in_files = (each for stack in stacks_in(dump) for each in stack if not each.path.startswith("<"))
    frames = (Location(os.path.realpath(each.path), each.line) for each in in_files)
    own = (each for each in frames if each.path.startswith(project) and not is_installed(each.path))
    return Failure("crashed", describe_death(-signal.SIGABRT if is_abort else code), next(own, None), dump)


def describe_death(code: int) -> str:
    if code >= _WINDOWS_EXCEPTIONS:
        return f"The script crashed with the Windows exception 0x{code:08X}."
    if code >= 0:
        return f"The script ended its process with status {code} (`os._exit`, or a library)."
    message = f"The script was killed by {signal_name(-code)}."
    if signal_name(-code) == "SIGKILL":
        message += " That is how the system ends a process when memory runs out."
    return message


def signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")


def stacks_in(dump: str) -> list[list[Location]]:
    """What `faulthandler` wrote, innermost frame first: the current thread's, then from the main one's on."""
    parts = _THREAD.split(dump)[1:]
    threads = sorted(zip(parts[-2::-2], parts[::-2], strict=True), key=lambda each: each[0] == "Thread")
    stacks = (
        [Location(_unescaped(path), int(line)) for path, line in _FRAME.findall(text)] for _, text in threads
    )
    return [stack for stack in stacks if stack]


def _unescaped(path: str) -> str:
    """`faulthandler` writes ASCII only."""
    return path if os.path.exists(path) else _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), path)


def summary_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # The script's own `__str__`.
        text = ""
    line = text.strip().partition("\n")[0][:500].encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {line}".removesuffix(": ")


def explain_launcher_exit(launcher: str, code: int, output: str, started: bool) -> Failure:
    if started:
        message = f"The connection through `{launcher}` ended in the middle of the run, with status {code}."
    else:
        message = f"The launcher `{launcher}` ended with status {code} before the script started."
    if code == 0 and not started:
        message += " It must run the command that follows its words, and pass stdin and stdout on."
    if code == _NOT_FOUND and not started:
        message += " The `python` setting names the interpreter on its side."
    return _with_last_lines(message, output, 3)


def explain_torchrun_exit(code: int, output: str) -> Failure:
    return _with_last_lines(f"torchrun ended with status {code} before the script started.", output)


def _with_last_lines(message: str, output: str, count: int = 1) -> Failure:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return Failure("environment", " ".join([message, *lines[-count:]]), traceback=output)
