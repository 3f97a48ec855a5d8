"""What an edit does to the script's lowerings, which are paired by their order."""

from __future__ import annotations

from collections import Counter

from qdqlint.report import Conversion, Report
from qdqlint.report.backend_limits import limits_of
from qdqlint.report.layer import FLOAT
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.wording import counted, listed


def moves(baseline: Report, trial: Report) -> list[str]:
    """For a title, or to follow "The edit": "moves head off the accelerator, changes 1 partition to 2"."""
    effects = []
    for old, new in zip(baseline.conversions, trial.conversions, strict=False):
        effects += ["lets XNNPACK lower the model"] * becomes_lowerable(old, new)
        known = {layer.fqn for layer, _ in limits_of(old)}
        if lost := [layer.fqn for layer, _ in limits_of(new) if layer.fqn not in known]:
            effects.append(f"keeps XNNPACK from lowering {listed(lost, 2)}")
    for before, after in zip(baseline.lowerings, trial.lowerings, strict=False):
        if not (before.delegation and after.delegation):
            continue
        place = "the XNNPACK delegate" if before.backend == "XNNPACK" else "the accelerator"
        place += f" in {before.name}" * (len(baseline.lowerings) > 1)
        delegations = before.delegation, after.delegation
        then, now = (Counter(op.site.layer for op in each.rejected) for each in delegations)
        partitions = [len(each.partitions) for each in delegations]
        found = [f"moves {listed(list(now - then), 2)} off {place}"] * bool(now - then)
        if returned := [layer for layer in then if layer not in now]:
            found.append(f"moves {listed(returned, 2)} onto {place}")
        if partitions[0] != partitions[1]:
            found.append(f"changes {counted(partitions[0], 'partition')} to {partitions[1]}")
        effects += [", ".join(found)] * bool(found)
    return effects


def becomes_lowerable(before: Conversion, after: Conversion) -> bool:
    return bool(limits_of(before)) and not limits_of(after)


def risks(fix: SetConfig, report: Report) -> list[str]:
    """For the title of an edit that has not been run."""
    floats = [name for name, keys in fix.layers.items() if FLOAT in keys]
    backends = {each.backend for each in report.lowerings if each.run == fix.conversion_index}
    return [f"may move {listed(floats, 2)} off the accelerator"] * bool(floats and backends - {"", "XNNPACK"})
