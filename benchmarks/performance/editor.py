"""Round trips to a real `qdqlint serve` that holds 5,000 layers, while a worker runs a script.

The layers are copies of those of a small real run (see `large_project`), 500 of them with a finding. They
come in two shapes: 10 lines that define 500 layers each, and a 10,000-line file that defines one on each of
5,000 lines and calls it on another.

A round is a keystroke and the hover that follows it at once, then a hover, a code action and a screen's inlay
hints at a random layer, each after a random pause, so that they also meet the republishing of diagnostics.
Many keystrokes leave the file without a syntax tree, and the edits add up over ten places. The code action is
the one that an editor sends when the cursor moves, on a line with a finding; it waits for no trial.
"""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.performance.client import Client
from benchmarks.performance.large_project import LargeProject, enlarge, measure_small_model
from benchmarks.performance.row import Row
from qdqlint.session.cache import Cache

_LAYERS = 5000
_SHAPES = {"on 10 lines": 10, "a line each": _LAYERS}
_TARGET_MS = 20
_PLACES = 10
_TYPED = ("self.act = nn.ELU()", "# Try a wider one.")
_INDENT = 8
_SCREEN = 100
_LONGEST_PAUSE_S = 0.04
_AUTOMATIC = 2
_BUSY_SCRIPT = """\
import time

while True:
    end = time.monotonic() + 0.01
    while time.monotonic() < end:
        pass
    print("epoch", time.monotonic(), flush=True)
"""


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(Path(folder, "cache"))
        small = measure_small_model(Path(folder, "project").resolve(), cache)
        times = {
            shape: round_trips(enlarge(small, cache, _LAYERS, lines), cache)
            for shape, lines in _SHAPES.items()
        }
    return [_row(what, {shape: times[shape][what] for shape in times}) for what in next(iter(times.values()))]


def _row(what: str, times_ms: dict[str, list[float]]) -> Row:
    p95 = {shape: statistics.quantiles(each, n=20)[-1] for shape, each in times_ms.items()}
    return Row(
        f"{what}; {_LAYERS:,} layers, during a run",
        ", ".join(f"{figure:.1f} ms {shape}" for shape, figure in p95.items()),
        f"95% within {max(p95.values()):.1f} ms",
        f"95% within {_TARGET_MS} ms",
        max(p95.values()) <= _TARGET_MS,
    )


def round_trips(project: LargeProject, cache: Cache) -> dict[str, list[float]]:
    """In milliseconds."""
    busy = project.script.with_name("train.py")
    busy.write_text(_BUSY_SCRIPT, encoding="utf-8")
    client = Client(project.script.parent, cache.folder)
    try:
        for path in (project.script, project.model):
            item = {
                "uri": path.as_uri(),
                "languageId": "python",
                "version": 0,
                "text": path.read_text("utf-8"),
            }
            client.notify("textDocument/didOpen", {"textDocument": item})
        client.request(
            "workspace/executeCommand", {"command": "qdqlint.analyze", "arguments": [busy.as_uri()]}
        )
        _await(
            lambda: client.heard["window/logMessage"] > 2 and client.heard["textDocument/publishDiagnostics"]
        )
        times = _Typist(client, project).work()
        printed = client.heard["window/logMessage"]
        _await(lambda: client.heard["window/logMessage"] > printed)  # The run has lasted to the end.
        return times
    finally:
        client.close()


def _await(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server publishes nothing, or its script does not run")
        time.sleep(0.05)


class _Typist:
    def __init__(self, client: Client, project: LargeProject) -> None:
        self._client = client
        self._document = {"uri": project.model.as_uri()}
        self._random = random.Random(0)
        self._lines = [line - 1 for line in project.definitions]
        """Where each definition is now."""
        self._times: dict[str, list[float]] = defaultdict(list)

    def work(self) -> dict[str, list[float]]:
        for version, edit in enumerate(self._keystrokes(), 1):
            started = time.perf_counter()
            change = {
                "textDocument": {**self._document, "version": version},
                "contentChanges": [edit],
            }
            self._client.notify("textDocument/didChange", change)
            self._hover("Re-anchoring after a keystroke", started)
            self._hover("Hover", self._pause())
            self._code_action(self._pause())
            self._inlay_hints(self._pause())
        return self._times

    def _keystrokes(self) -> Iterator[dict[str, Any]]:
        def insertion(line: int, column: int, text: str) -> dict[str, Any]:
            cursor = {"line": line, "character": column}
            return {"range": {"start": cursor, "end": cursor}, "text": text}

        for place in range(_PLACES):
            at, typed = self._random.choice(self._lines), _TYPED[place % len(_TYPED)]
            self._lines = [line + (line >= at) for line in self._lines]
            yield insertion(at, 0, " " * _INDENT + "\n")
            yield from (insertion(at, column, key) for column, key in enumerate(typed, _INDENT))

    def _pause(self) -> float:
        time.sleep(self._random.uniform(0, _LONGEST_PAUSE_S))
        return time.perf_counter()

    def _ask(self, what: str, started: float, method: str, params: dict[str, Any]) -> Any:
        answer = self._client.request(f"textDocument/{method}", {"textDocument": self._document, **params})
        self._times[what].append(1000 * (time.perf_counter() - started))
        if not answer:
            raise RuntimeError(f"{method} had no answer for {params}")
        return answer

    def _hover(self, what: str, started: float) -> None:
        n = self._random.randrange(len(self._lines))
        answer = self._ask(what, started, "hover", {"position": {"line": self._lines[n], "character": 14}})
        if f".conv{n}**" not in answer["contents"]["value"]:
            raise RuntimeError(f"the hover on conv{n} is of another layer")

    def _code_action(self, started: float) -> None:
        line = self._random.choice(self._lines if len(self._lines) < _LAYERS else self._lines[::10])
        context = {"diagnostics": [], "triggerKind": _AUTOMATIC}
        self._ask("Code action", started, "codeAction", {"range": _range(line, line), "context": context})

    def _inlay_hints(self, started: float) -> None:
        top = max(0, self._random.choice(self._lines) - _SCREEN // 2)
        self._ask("Inlay hints", started, "inlayHint", {"range": _range(top, top + _SCREEN)})


def _range(first: int, last: int) -> dict[str, Any]:
    return {"start": {"line": first, "character": 0}, "end": {"line": last, "character": 0}}


if __name__ == "__main__":
    print(*(row.markdown() for row in rows()), sep="\n")
