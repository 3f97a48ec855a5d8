"""`fix` at no cost in size, where repairs have to do the work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.fixing.hand_edits import CASES
from benchmarks.fixing.judge import Result, judge
from benchmarks.fixing.processes import ask
from benchmarks.fixing.project import Fixed, project_of
from benchmarks.fixing.script import Script
from benchmarks.fixing.table import heading, row, verdict

_LEAST_SQNR_DB = {"resnet18_per_tensor": 26, "resnet18_4bit": 17}
_MOST_KL = {"smollm2_int4": 0.16}
_STATIC = ("distilbert_static", "dinov2_static")
_STATIC_GAIN_DB = 6
_LOST_IN_RUNTIME_DB = 0.5
_PTE_LEEWAY = 1.001
NAMES = (*_LEAST_SQNR_DB, *_MOST_KL, *_STATIC)


def _target(name: str, before: Result, after: Result, fixed: Fixed) -> tuple[str, bool]:
    """In words, and whether it is met."""
    if name in _LEAST_SQNR_DB:
        return f"{_LEAST_SQNR_DB[name]} dB", after.sqnr_db >= _LEAST_SQNR_DB[name]
    if name in _MOST_KL:
        return f"KL {_MOST_KL[name]}", after.kl is not None and after.kl <= _MOST_KL[name]
    formats = [fixed.run["default"], *fixed.run["exceptions"].values()]
    floats = [fixed.run[when]["float_layers"] for when in ("before", "after")]
    is_static = "dynamic" not in str(formats) and floats[0] == floats[1]
    gains = after.sqnr_db >= before.sqnr_db + _STATIC_GAIN_DB
    return f"+{_STATIC_GAIN_DB} dB, static, no layer moved to float", gains and is_static


def _compare_lowered(name: str, repaired: Script) -> None:
    scripts = CASES[name].script, repaired
    (before, after), _ = ask("lowering", [asdict(each) for each in scripts])
    simulated_before, simulated_after = judge(scripts)
    least_db = before["sqnr_db"] + simulated_after.sqnr_db - simulated_before.sqnr_db - _LOST_IN_RUNTIME_DB
    heading(f"{name} on XNNPACK", "as it is", "repaired", "target")
    is_no_larger = after["pte_bytes"] <= _PTE_LEEWAY * before["pte_bytes"]
    row("bytes of the .pte", before["pte_bytes"], verdict(str(after["pte_bytes"]), is_no_larger), "the same")
    is_delegated = after["delegated"] == before["delegated"]
    row("delegated layers", before["delegated"], verdict(str(after["delegated"]), is_delegated), "the same")
    row(
        "SQNR in the runtime",
        f"{before['sqnr_db']:.2f} dB",
        verdict(f"{after['sqnr_db']:.2f} dB", after["sqnr_db"] >= least_db),
        f"the gain, less {_LOST_IN_RUNTIME_DB} dB",
    )


def compare(names: Sequence[str]) -> None:
    heading("case", "as it is", "edit", "repairs", "time added", "time of `fix`", "result", "target")
    repaired = {}
    for name in names:
        with project_of(CASES[name].script) as project:
            fixed = project.fix("--max-size", "+0%")
        repaired[name] = fixed.script
        before, after = judge([CASES[name].script, fixed.script])
        target, is_met = _target(name, before, after, fixed)
        row(
            name,
            before,
            fixed.title,
            ", ".join(fixed.run["repairs"]) or "none",
            f"{fixed.run['repairs_s'] or 0:.0f} s",
            fixed.times,
            verdict(str(after), is_met and after.packed_bytes <= before.packed_bytes),
            f"{target}, no larger",
        )
    for name, script in repaired.items():
        if CASES[name].lowers:
            _compare_lowered(name, script)
