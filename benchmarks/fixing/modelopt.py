"""`fix` against ModelOpt's `auto_quantize`, on SmolLM2 at three sizes between all-int4 and all-int8."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.fixing.hand_edits import CASES
from benchmarks.fixing.judge import judge
from benchmarks.fixing.processes import ROOT, Times, ask
from benchmarks.fixing.project import growth, project_of
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import path_for, store
from benchmarks.fixing.table import heading, row, verdict

METHODS = ("gradient", "aumann_shapley")
_BITS = (5.75, 6.5, 7.25)
"""With the scales, all-int4 has 5 bits a weight and all-int8 has 8.05."""
_FORMATS = ("int4-g32", "int8-channel")
_SCRIPT = CASES["smollm2_int4"].script
_JOB = Path(__file__).with_name("auto_quantize.py")
_PYTHON = ROOT / ".tools" / "llm" / "bin" / "python"
_SETUP = ROOT / "scripts" / "setup-llm"


def _on_all_pages(script: Script) -> Script:
    """On every page that neither tool has seen. The case's eight cannot tell close plans apart."""
    return script.edited("pages[1::2][:8]", "pages[1::2] + pages[::2][16:]")


def _with_int8(layers: list[str]) -> Script:
    """ModelOpt's choice in the case's own script, so that one judge and one count serve both tools."""
    int8 = f"quantize_(model, IntxWeightOnlyConfig(), lambda module, name: name in {layers})"
    script = _SCRIPT.edited('name != "lm_head"', f"name not in {['lm_head', *layers]}")
    return script.edited("\nsignal, noise, divergences =", f"{int8}\nsignal, noise, divergences =")


def _run(method: str, bits: Sequence[float], **variables: str) -> dict[str, Any]:
    """The time is that of a job for the first size."""
    request = {"method": method, "bits": bits, "started_at": time.time()}
    answer, _ = ask(_JOB.stem, request, _PYTHON, **variables)
    return dict(answer)


def _auto_quantize(method: str) -> tuple[list[Script], Times]:
    path = path_for(".json", _JOB.read_text(), (ROOT / "requirements-llm.txt").read_text(), method, _BITS)
    if not path.exists():
        store(path, _run(method, _BITS))
    answer = json.loads(path.read_text())
    return [_with_int8(each) for each in answer["int8_layers"]], Times(**answer["times"])


def show_rivals(methods: Sequence[str]) -> None:
    subprocess.run(_SETUP, check=True)
    heading("ModelOpt's method", *(f"{bits} bits" for bits in _BITS), "time")
    for method in methods:
        scripts, times = _auto_quantize(method)
        row(method, *judge(scripts), times)


def compare(methods: Sequence[str]) -> None:
    subprocess.run(_SETUP, check=True)
    rivals = {method: _auto_quantize(method) for method in methods}
    quickest = min(rivals, key=lambda method: rivals[method][1].wall_s)
    (start,) = judge([_SCRIPT])

    heading(
        "bits",
        *(f"`{each}`" for each in rivals),
        "`fix`",
        "KL",
        "all pages",
        f"`{quickest}`",
        "`fix`",
        "time",
    )
    for index, bits in enumerate(_BITS):
        edited = [scripts[index] for scripts, _ in rivals.values()]
        theirs = judge(edited)
        # `fix` must match the best of ModelOpt's models, in the bytes of the smallest.
        most_bytes, least_kl = min(each.packed_bytes for each in theirs), min(each.kl for each in theirs)
        # Timed in turn, since a machine's speed drifts. A worker asks for huge pages, so ModelOpt does too.
        their_times = Times(**_run(quickest, [bits], THP_MEM_ALLOC_ENABLE="1")["times"])
        with project_of(_SCRIPT) as project:
            fixed = project.fix_with_only(_FORMATS, growth(start.packed_bytes, most_bytes))
        scripts, times = [fixed.script], fixed.times
        (ours,) = judge(scripts)
        *all_theirs, all_ours = (each.kl for each in judge(list(map(_on_all_pages, edited + scripts))))
        is_as_good = ours.kl <= least_kl and ours.packed_bytes <= most_bytes
        row(
            bits,
            *theirs,
            ours,
            verdict(f"{ours.kl / least_kl:.3f}×", is_as_good),
            f"{all_ours:.4f}; {min(all_theirs):.4f}",
            their_times,
            times,
            verdict(f"{times.wall_s / their_times.wall_s:.2f}×", times.wall_s <= their_times.wall_s),
        )
