"""The ResNet example, by the wall clock: run plainly, checked, and saved in an editor."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from benchmarks.performance.client import Client
from benchmarks.performance.row import Row

_EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet18" / "quantize.py"
_REPEATS = 3
_PATIENCE_S = 300


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        root, cache = Path(folder, "project").resolve(), Path(folder, "cache")
        root.mkdir()
        script = Path(shutil.copy(_EXAMPLE, root))
        check = [sys.executable, "-m", "qdqlint", "check", str(script)]
        _time(cache, sys.executable, str(script))  # Downloads the model, and fills the page cache.
        plain, first = [], []
        for _ in range(_REPEATS):
            plain.append(_time(cache, sys.executable, str(script)))
            shutil.rmtree(cache, ignore_errors=True)
            first.append(_time(cache, *check))
        cached = [_time(cache, *check) for _ in range(_REPEATS)]
        saves = _saves(script, cache)

    def row(what: str, times_s: list[float], target: float) -> Row:
        ours, theirs = statistics.median(times_s), statistics.median(plain)
        measured = f"{ours:.2f} s; the plain script {theirs:.1f} s"
        return Row(what, measured, f"{ours / theirs:.3g}×", f"{target}×", ours <= target * theirs)

    return [
        row("First `check` of the ResNet example, candidates included", first, 1.5),
        row("Save after a config edit, to new diagnostics", saves, 0.35),
        row("`check` from the cache", cached, 0.03),
    ]


def _time(cache: Path, *command: str) -> float:
    started = time.perf_counter()
    environment = {**os.environ, "QDQLINT_CACHE_DIR": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if " dB" not in done.stdout or done.returncode not in (0, 1):
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def _saves(script: Path, cache: Path) -> list[float]:
    """Switches per-channel weights on and off, in a server that has run the script once."""
    client, document = Client(script.parent, cache), {"uri": script.as_uri()}
    original = script.read_text()
    texts = cycle([original.replace("is_per_channel=False", "is_per_channel=True"), original])
    times_s = []
    try:
        opened = {**document, "languageId": "python", "version": 0, "text": original}
        client.notify("textDocument/didOpen", {"textDocument": opened})
        client.request(
            "workspace/executeCommand", {"command": "qdqlint.analyze", "arguments": [script.as_uri()]}
        )
        for version in range(1, _REPEATS + 1):
            _await_quiet(client)
            before = _messages(client, script)
            script.write_text(text := next(texts))
            change = {"textDocument": {**document, "version": version}, "contentChanges": [{"text": text}]}
            client.notify("textDocument/didChange", change)
            started = time.perf_counter()
            client.notify("textDocument/didSave", {"textDocument": document})
            _await(lambda before=before: _are_new(_messages(client, script), before))
            times_s.append(time.perf_counter() - started)
    finally:
        client.close()
    return times_s


def _messages(client: Client, script: Path) -> list[str]:
    return [each["message"] for each in client.diagnostics.get(script.as_uri(), ())]


def _are_new(messages: list[str], before: list[str]) -> bool:
    return messages != before and not any("stale" in each for each in messages)


def _await_quiet(client: Client) -> None:
    time.sleep(2)
    _await(lambda: not client.running)


def _await(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server did not get there")
        time.sleep(0.01)
