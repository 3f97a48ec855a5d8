"""Says why a worker ended before it was done."""

from __future__ import annotations

import os
import re
import signal

from qdqlint.report import Failure, Location

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)


def explain_exit(code: int, output: str, project: str, started: bool) -> Failure:
    if not started:
        last_words = output.strip().rpartition("\n")[2]
        message = f"The interpreter ended with status {code} before the script started. {last_words}"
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
