"""Seeded rounds of edit, save, cancel and kill against one server, on Linux: `python -m benchmarks.soak`.

The oracle is the text. Each layer's line ends in a marker, and `BAD` names the one layer that is rounded.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.performance.client import Client

_PATIENCE_S = 90
_MOST_GROWTH_MB = 3.0
_LAYERS = [f"fc{number}" for number in range(4)]
_SHARES = {
    "type": 26,
    "save": 11,
    "save while it runs": 5,
    "save a syntax error": 6,
    "cancel": 24,
    "cancel at once": 1,
    "kill the run": 25,
    "kill the worker in a run": 1.4,
    "kill the idle worker": 0.6,
}
_FILLERS = ("", "        # é, 层 and 🙂", "        _ = {}", "        '🙂' * {}", "        # self.fc0 = {}")
_BROKEN = "        ) # broken"
_MODEL = [
    "from torch import nn",
    'BAD = "fc0"',
    "class Net(nn.Module):",
    "    def forward(self, x):",
    "        for layer in self.children():",
    "            x = layer(x)",
    "        return x",
    "    def __init__(self):",
    "        super().__init__()",
    *(f"        self.{name} = nn.Linear(8, 8, bias=False)  # marks {name}" for name in _LAYERS),
]
_BODY = len(_MODEL) - len(_LAYERS)
_SCRIPT = """\
import copy, os, subprocess, time
import torch
import qdqlint

print("pids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
time.sleep(0.2)
import model

torch.manual_seed(0)
net = model.Net()
rounded = copy.deepcopy(net)
for name, layer in rounded.named_children():
    steps = 3 if name == model.BAD else 3000
    layer.weight.data = (layer.weight.data * steps).round() / steps
qdqlint.compare(net, rounded, torch.randn(16, 8))
"""


class BreachError(Exception):
    pass


def require(holds: object, breach: str) -> None:
    if not holds:
        raise BreachError(breach)


def processes_with(variable: bytes) -> dict[int, int]:
    """Each with its parent. What the server starts inherits its environment, wherever it then goes."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has just ended.
            if variable in (folder / "environ").read_bytes():
                found[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    return found


class Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        self.random, self.lines = random.Random(seed), list(_MODEL)
        self.root, self.mark = folder / "project", os.fsencode(folder / "cache")
        self.model, self.script = self.root / "model.py", self.root / "quantize.py"
        self.root.mkdir()
        (self.root / "pyproject.toml").write_text('[tool.qdqlint]\nrun-on-save = "always"\n')
        self.script.write_text(_SCRIPT)
        self.model.write_text(self.text, encoding="utf-8")
        self.client = Client(self.root, folder / "cache")
        self.document: dict[str, Any] = {"uri": self.model.as_uri(), "version": 1}
        self.checked: Counter[str] = Counter()
        self.slowest_answer_s = 0.0
        opened = {**self.document, "languageId": "python", "text": self.text}
        self.client.notify("textDocument/didOpen", {"textDocument": opened})

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    def play(self, kind: str) -> None:
        for _ in range(self.random.randint(1, 8)):
            self.edit()
        self.client.log.clear()
        if kind == "kill the idle worker":
            self.kill(self.workers())
        elif kind == "save a syntax error":
            self.save_broken()
        elif kind != "type":
            self.start_run()
            self.disturb(kind)
        self.settle()
        self.check_ranges()
        if kind in ("save", "save while it runs"):
            require(self.is_fresh(), f"no fresh results after a save: {self.client.status}")
        require(not self.client.errors, f"the server failed: {self.client.errors}")

    def disturb(self, kind: str) -> None:
        if kind not in ("save", "cancel at once"):
            pid = self.until(lambda: re.search(r"pids (\d+)", str(list(self.client.log))), "a start")[1]
            time.sleep(self.random.uniform(0, 0.2))
        if kind.startswith("cancel"):
            self.command("qdqlint.cancel")
        elif kind == "kill the run":
            self.kill([int(pid)])
        elif kind == "kill the worker in a run":
            self.kill(self.workers())
        elif kind == "save while it runs":
            self.change_meaning()
            self.save()

    def edit(self) -> None:
        at, number = self.random.randrange(_BODY, len(self.lines)), self.random.randrange(10**6)
        line = self.lines[at]
        if self.random.random() < 0.5 and len(self.lines) < 50:
            self.replace(at, at, self.random.choice(_FILLERS).format(number))
        elif "# marks" not in line:
            self.replace(at, at + 1)
        else:
            before = self.random.choice(("", "'🙂é'; ", f"_ = {number}; "))
            self.replace(at, at + 1, f"        {before}{line[line.index('self.') :]}")

    def replace(self, start: int, end: int, *lines: str) -> None:
        self.lines[start:end] = lines
        self.document["version"] += 1
        span = {"start": {"line": start, "character": 0}, "end": {"line": end, "character": 0}}
        change = {"range": span, "text": "".join(f"{line}\n" for line in lines)}
        self.client.notify(
            "textDocument/didChange", {"textDocument": self.document, "contentChanges": [change]}
        )
        self.check_ranges()

    def change_meaning(self) -> None:
        self.replace(1, 2, f'BAD = "{self.random.choice(_LAYERS)}"; ROUND = {self.document["version"]}')

    def save(self) -> None:
        (staged := self.model.with_suffix(".new")).write_text(self.text, encoding="utf-8")
        staged.replace(self.model)
        self.client.notify("textDocument/didSave", {"textDocument": {"uri": self.document["uri"]}})

    def save_broken(self) -> None:
        at = self.random.randrange(_BODY, len(self.lines))
        self.replace(at, at, _BROKEN)
        self.save()
        self.settle()
        lines = [each["range"]["start"]["line"] for each in self.diagnostics("script-error")]
        require(lines == [at], f"the syntax error on line {at} shows on {lines}")
        self.replace(at, at + 1)

    def start_run(self) -> None:
        self.change_meaning()
        if self.random.random() < 0.3:
            self.model.write_text(self.text, encoding="utf-8")
            self.command("qdqlint.analyze", self.script.as_uri())
        else:
            self.save()

    def command(self, name: str, *arguments: str) -> None:
        self.client.request("workspace/executeCommand", {"command": name, "arguments": arguments})

    def workers(self) -> list[int]:
        return [pid for pid, parent in processes_with(self.mark).items() if parent == self.client.pid]

    def kill(self, pids: list[int]) -> None:
        for pid in set(pids) & set(processes_with(self.mark)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def hover(self) -> None:
        """Its answer comes after all that the server had to say to the messages before it."""
        start, position = time.monotonic(), {"line": self.random.randrange(len(self.lines)), "character": 14}
        document = {"uri": self.document["uri"]}
        self.client.request("textDocument/hover", {"textDocument": document, "position": position})
        self.slowest_answer_s = max(self.slowest_answer_s, time.monotonic() - start)

    def until(self, condition: Callable[[], Any], what: str) -> Any:
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            require(time.monotonic() < deadline, f"waited {_PATIENCE_S} s for {what}: {self.client.status}")
            time.sleep(0.03)
        return result

    def settle(self) -> None:
        def is_idle() -> bool:
            self.hover()
            return not (self.client.running or any(script["running"] for script in self.client.status))

        self.until(lambda: is_idle() and is_idle() and is_idle(), "the run's end")
        self.until(lambda: len(processes_with(self.mark)) <= 2, "all but the server and one worker to end")

    def diagnostics(self, code: str) -> list[Any]:
        return [
            each for each in self.client.diagnostics.get(self.document["uri"], []) if each["code"] == code
        ]

    def is_fresh(self) -> bool:
        return any("(stale" not in each["message"] for each in self.diagnostics("low-sqnr"))

    def check_ranges(self) -> None:
        self.hover()
        for each in self.diagnostics("low-sqnr"):
            layer, start, end = each["message"].partition(":")[0], *map(each["range"].get, ("start", "end"))
            line = self.lines[start["line"]]
            covered = line.encode("utf-16-le")[2 * start["character"] : 2 * end["character"]]
            is_right = line.endswith(f"# marks {layer}") and covered == f"self.{layer}".encode("utf-16-le")
            require(is_right and end["line"] == start["line"], f"{each} is wrong in\n{self.text}")
            self.checked["ranges"] += 1
            if "(stale" not in each["message"]:
                require(f'"{layer}"' in self.lines[1], f"{each} shows as fresh in\n{self.text}")
                self.checked["fresh results"] += 1

    def resources(self) -> tuple[float, int, int]:
        """Resident MB, file descriptors and threads."""
        folder = Path(f"/proc/{self.client.pid}")
        pages = int((folder / "statm").read_text().split()[1])
        counts = (len(os.listdir(folder / name)) for name in ("fd", "task"))
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, next(counts), next(counts)


def run(soak: Soak, rounds: int) -> None:
    started, kinds = time.monotonic(), soak.random.choices(list(_SHARES), list(_SHARES.values()), k=rounds)
    soak.command("qdqlint.analyze", soak.script.as_uri())
    soak.settle()
    require(soak.is_fresh(), f"the first run found nothing: {soak.client.diagnostics}")
    samples = []
    for number, kind in enumerate(kinds, 1):
        try:
            soak.play(kind)
        except BreachError as error:
            raise BreachError(f"round {number} ({kind}): {error}") from None
        samples.append(soak.resources())
        if number % 50 == 0:
            print(f"round {number}: {time.monotonic() - started:.0f} s, {samples[-1][0]:.1f} MB", flush=True)
    print(", ".join(f"{count} {what}" for what, count in (Counter(kinds) + soak.checked).items()))
    print(f"slowest answer: {1000 * soak.slowest_answer_s:.0f} ms")
    # The first fifth fills the caches, which are bounded.
    fifth = max(rounds // 5, 1)
    early, late = (zip(*part, strict=True) for part in (samples[fifth : 2 * fifth], samples[-fifth:]))
    for name, slack in (("MB", _MOST_GROWTH_MB), ("file descriptors", 0), ("threads", 1)):
        before, after = statistics.median(next(early)), statistics.median(next(late))
        print(f"{name}: {before:.1f} in the second fifth, {after:.1f} in the last")
        require(after <= before + slack, f"the server's {name} grew")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="qdqlint-soak-") as folder:
        soak = Soak(Path(folder).resolve(), options.seed)
        try:
            with contextlib.closing(soak.client):
                run(soak, options.rounds)
            soak.until(lambda: not processes_with(soak.mark), "every process to end with the server")
        except BreachError as error:
            print(f"breach: {error}", file=sys.stderr)
            return 1
    print(
        f"{os.times().children_user + os.times().children_system:.0f} s of CPU in the server and its workers"
    )
    print("no hang, no wrong range, no process left")
    return 0


if __name__ == "__main__":
    sys.exit(main())
