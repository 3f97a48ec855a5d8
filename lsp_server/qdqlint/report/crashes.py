"""Says why a worker ended before it was done."""

from __future__ import annotations

import os
import re
import signal

from qdqlint.report.location import Location
from qdqlint.report.run import Failure

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_NOT_FOUND = 127


def explain_exit(code: int, output: str, project: str, started: bool) -> Failure:
    if not started:
        message = (
            f"The interpreter ended with status {code} before the script started. {_last_words(output, 1)}"
        )
        return Failure("environment", message.strip(), traceback=output)
    if code >= 0:
        return Failure(
            "crashed", f"The script ended its process with status {code} (`os._exit`, or a library)."
        )
    names = {member.value: member.name for member in signal.Signals}
    message = f"The script was killed by {names.get(-code, f'signal {-code}')}."
    if names.get(-code) == "SIGKILL":
        message += " That is how the system ends a process when memory runs out."
    dump = output.rpartition("Current thread")[2]
    frames = (Location(os.path.realpath(path), int(line)) for path, line in _FRAME.findall(dump))
    own = (each for each in frames if each.path.startswith(project) and "-packages" not in each.path)
    return Failure("crashed", message, next(own, None), dump)


def explain_launcher_exit(launcher: str, code: int, output: str, started: bool) -> Failure:
    if started:
        message = f"The connection through `{launcher}` ended in the middle of the run, with status {code}."
    else:
        message = f"The launcher `{launcher}` ended with status {code} before the script started."
    if code == 0 and not started:
        message += " It must run the command that follows its words, and pass stdin and stdout on."
    if code == _NOT_FOUND and not started:
        message += " The `python` setting names the interpreter on its side."
    return Failure("environment", f"{message} {_last_words(output, 3)}".strip(), traceback=output)


def explain_torchrun_exit(code: int, output: str) -> Failure:
    message = f"torchrun ended with status {code} before the script started. {_last_words(output, 1)}"
    return Failure("environment", message.strip(), traceback=output)


def _last_words(output: str, lines: int) -> str:
    return " ".join([line.strip() for line in output.splitlines() if line.strip()][-lines:])
