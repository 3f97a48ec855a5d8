"""`fix` against ModelOpt's `auto_quantize`, on SmolLM2 at three sizes between all-int4 and all-int8."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.fixing.hand_edits import CASES
from benchmarks.fixing.judge import Result, judge
from benchmarks.fixing.processes import ROOT, Times, ask
from benchmarks.fixing.project import growth, project_of
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import path_for, store
from benchmarks.fixing.table import heading, row, verdict

METHODS = ("gradient", "aumann_shapley")
_BITS = (5.75, 6.5, 7.25)
"""With the scales, all-int4 has 5 bits a weight and all-int8 has 8.05."""
_KEYS = ("int4-g32", "int8-channel")
_SCRIPT = CASES["smollm2_int4"].script
_SETUP = ROOT / "scripts" / "setup-llm"


def _with_int8(layers: list[str]) -> Script:
    """ModelOpt's choice in the case's own script, so that one judge and one count serve both tools."""
    int8 = f"quantize_(model, IntxWeightOnlyConfig(), lambda module, name: name in {layers})"
    script = _SCRIPT.edited('name != "lm_head"', f"name not in {['lm_head', *layers]}")
    return script.edited("\nsignal, noise, divergences =", f"{int8}\nsignal, noise, divergences =")


def _auto_quantize(method: str) -> tuple[list[Result], Times]:
    """The time is that of a job for one size."""
    job = Path(__file__).with_name("auto_quantize.py")
    path = path_for(".json", job.read_text(), (ROOT / "requirements-llm.txt").read_text(), method, _BITS)
    if not path.exists():
        subprocess.run(_SETUP, check=True)
        request = {"method": method, "bits": _BITS, "started_at": time.time()}
        store(path, ask(job.stem, request, ROOT / ".tools" / "llm" / "bin" / "python")[0])
    answer = json.loads(path.read_text())
    return judge([_with_int8(each) for each in answer["int8_layers"]]), Times(**answer["times"])


def show_rivals(methods: Sequence[str]) -> None:
    heading("ModelOpt's method", *(f"{bits} bits" for bits in _BITS), "time")
    for method in methods:
        results, times = _auto_quantize(method)
        row(method, *results, times)


def compare(methods: Sequence[str]) -> None:
    rivals = {method: _auto_quantize(method) for method in methods}
    # The smallest of ModelOpt's models, so that `fix` never has more bytes than one that it is compared with.
    by_size = zip(*(results for results, _ in rivals.values()), strict=True)
    (start,) = judge([_SCRIPT])
    sizes = [growth(start.packed_bytes, min(each.packed_bytes for each in same)) for same in by_size]

    restricted, times = [], []
    with project_of(_SCRIPT) as project:
        for size in sizes:
            scripts, taken = project.fix_with_only(_KEYS, [size])
            restricted += scripts
            times.append(taken)
    judged = judge(restricted)

    heading("bits", "ModelOpt's method", "ModelOpt", "`fix`", "KL", "time", "target", "`fix` starts from")
    for index, bits in enumerate(_BITS):
        ours, our_times = judged[index], times[index]
        for method, (results, their_times) in rivals.items():
            theirs = results[index]
            is_as_good = ours.kl <= theirs.kl and ours.packed_bytes <= theirs.packed_bytes
            row(
                bits,
                method,
                f"{theirs}, {their_times}",
                f"{ours}, {our_times}",
                verdict(f"{ours.kl / theirs.kl:.2f}×", is_as_good),
                verdict(
                    f"{our_times.wall_s / their_times.wall_s:.2f}×", our_times.wall_s <= their_times.wall_s
                ),
                "at most 1× for both",
                "the cached analysis" if index else "nothing",
            )
