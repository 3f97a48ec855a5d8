"""The ResNet example, by the wall clock: run plainly, checked, and saved in an editor."""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

from benchmarks.performance.client import Client
from benchmarks.performance.row import Row

_EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet18" / "quantize.py"
_MODEL = "resnet18.a1_in1k"
_SAVE_TARGET = 0.35
_REPEATS = 3
_SAVES = 6
_QUIET_S = 4
_PATIENCE_S = 300


def rows() -> list[Row]:
    with _copy_of_example(_MODEL) as (script, cache):
        check = [sys.executable, "-m", "qdqlint", "check", str(script)]
        plain, first = [], []
        for _ in range(_REPEATS):
            plain.append(_time(cache, sys.executable, str(script)))
            shutil.rmtree(cache, ignore_errors=True)
            first.append(_time(cache, *check))
        cached = [_time(cache, *check) for _ in range(_REPEATS)]
        saves = _saves(script, cache)
    return [
        _row("First `check` of the ResNet example, candidates included", first, plain, 1.5),
        _row("Save after a config edit, to new diagnostics", *saves, _SAVE_TARGET),
        _row("`check` from the cache", cached, plain, 0.03),
    ]


def save_row(what: str, model: str) -> Row:
    """`model` is the name of one of timm's."""
    with _copy_of_example(model) as (script, cache):
        return _row(what, *_saves(script, cache), _SAVE_TARGET)


@contextlib.contextmanager
def _copy_of_example(model: str) -> Iterator[tuple[Path, Path]]:
    """The script, and a folder for its cache."""
    text = _EXAMPLE.read_text(encoding="utf-8")
    if _MODEL not in text:
        raise RuntimeError(f"{_EXAMPLE} no longer loads {_MODEL}")
    with tempfile.TemporaryDirectory() as folder:
        script, cache = Path(folder, "project", _EXAMPLE.name).resolve(), Path(folder, "cache")
        script.parent.mkdir()
        script.write_text(text.replace(_MODEL, model), encoding="utf-8")
        _time(cache, sys.executable, str(script))  # Downloads the model, and fills the page cache.
        yield script, cache


def _row(what: str, times_s: list[float], plain_s: list[float], target: float) -> Row:
    ours, theirs = statistics.median(times_s), statistics.median(plain_s)
    measured = f"{ours:.2f} s; the plain script {theirs:.1f} s"
    return Row(what, measured, f"{ours / theirs:.3g}×", f"{target}×", ours <= target * theirs)


def _time(cache: Path, *command: str) -> float:
    started = time.perf_counter()
    environment = {**os.environ, "QDQLINT_CACHE_DIR": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if " dB" not in done.stdout or done.returncode not in (0, 1):
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def _saves(script: Path, cache: Path) -> tuple[list[float], list[float]]:
    """Switches per-channel weights on and off, in a server that has run the script once.

    Gives the times of the saves, and those of a plain run before each, since a machine's speed drifts.
    """
    client, document = Client(script.parent, cache), {"uri": script.as_uri()}
    original = script.read_text()
    texts = cycle([original.replace("is_per_channel=False", "is_per_channel=True"), original])
    times_s, plain_s = [], []
    try:
        opened = {**document, "languageId": "python", "version": 0, "text": original}
        client.notify("textDocument/didOpen", {"textDocument": opened})
        client.request(
            "workspace/executeCommand", {"command": "qdqlint.analyze", "arguments": [script.as_uri()]}
        )
        for version in range(1, _SAVES + 1):
            _await_quiet(client)
            plain_s.append(_time(cache, sys.executable, str(script)))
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
    return times_s, plain_s


def _messages(client: Client, script: Path) -> list[str]:
    return [each["message"] for each in client.diagnostics.get(script.as_uri(), ())]


def _are_new(messages: list[str], before: list[str]) -> bool:
    return messages != before and not any("stale" in each for each in messages)


def _await_quiet(client: Client) -> None:
    """Plans are made between a run and the trials of its fixes, and show no progress."""
    busy_at = time.monotonic()

    def is_quiet() -> bool:
        nonlocal busy_at
        busy_at = time.monotonic() if client.running else busy_at
        return time.monotonic() > busy_at + _QUIET_S

    _await(is_quiet)


def _await(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server did not get there")
        time.sleep(0.01)
