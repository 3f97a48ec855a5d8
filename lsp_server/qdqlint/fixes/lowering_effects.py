"""What an edit does to the script's lowerings, which are paired by their order."""

from __future__ import annotations

from collections import Counter

from qdqlint.report import Lowering, Report
from qdqlint.report.layer import FLOAT
from qdqlint.report.lowering import Delegation
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import counted, listed


def breakage(baseline: Report, trial: Report) -> str | None:
    """What worked before the edit and does not after it."""
    stopped = trial.failure.message if trial.failure else "the script no longer gets that far"
    if len(trial.lowerings) < len(baseline.lowerings):
        return f"the edit breaks the lowering: {stopped}"
    for before, after in zip(baseline.lowerings, trial.lowerings, strict=False):
        for old in (stage for stage in before.stages if not stage.failure):
            new = after.stage(old.name)
            if new is None:
                return f"the edit breaks the lowering: {stopped}"
            if new.failure:
                return f"the edit breaks the lowering: {new.failure.message}"
            if new.comparison and new.comparison.is_mismatch and not _mismatches(before):
                return f"with the edit, the {new.name} stage leaves tolerance"
    return None


def _mismatches(lowering: Lowering) -> bool:
    return any(stage.comparison and stage.comparison.is_mismatch for stage in lowering.stages)


def moves(baseline: Report, trial: Report) -> list[str]:
    """For a title: "moves head off the accelerator, changes 1 partition to 2"."""
    effects = []
    for before, after in zip(baseline.lowerings, trial.lowerings, strict=False):
        if not (before.delegation and after.delegation):
            continue
        place = "the XNNPACK delegate" if before.backend == "XNNPACK" else "the accelerator"
        place += f" in {before.name}" * (len(baseline.lowerings) > 1)
        then, now = _on_the_cpu(before.delegation), _on_the_cpu(after.delegation)
        partitions = len(before.delegation.partitions), len(after.delegation.partitions)
        found = [f"moves {listed(list(now - then), 2)} off {place}"] * bool(now - then)
        if returned := [layer for layer in then if layer not in now]:
            found.append(f"moves {listed(returned, 2)} onto {place}")
        if partitions[0] != partitions[1]:
            found.append(f"changes {counted(partitions[0], 'partition')} to {partitions[1]}")
        effects += [", ".join(found)] * bool(found)
    return effects


def risks(fix: SetConfig, report: Report) -> list[str]:
    """For the title of an edit that has not been run."""
    floats = [name for name, keys in fix.layers.items() if FLOAT in keys]
    backends = {each.backend for each in report.lowerings if each.run == fix.conversion_index} - {
        "",
        "XNNPACK",
    }
    return [f"may move {listed(floats, 2)} off the accelerator"] * bool(floats and backends)


def _on_the_cpu(delegation: Delegation) -> Counter[str]:
    return Counter(each.site.layer for each in delegation.rejected)
