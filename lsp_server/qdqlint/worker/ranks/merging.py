"""Makes one report of the ranks' reports. The figures in them are merged already."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence

from qdqlint.report import Report, Run
from qdqlint.report.messages import Milestone, Receipt, Writes
from qdqlint.worker.ranks.board import Seat


def key_of(run: Run) -> str:
    """The same on every rank, though machines may keep the project in different folders."""
    where = run.location
    place = f"{os.path.basename(where.path)}:{where.line}:{where.call_end}" if where else ""
    return f"{place}#{run.occurrence}"


def unmerged(run: Run, seat: Seat) -> Run:
    note = f"These figures are those of rank {seat.rank} alone, out of {seat.size} ranks."
    return dataclasses.replace(run, notes=(*run.notes, note)) if seat.size > 1 else run


def merged(ranks: Sequence[tuple[Report, Receipt]]) -> tuple[Report, Receipt]:
    return _report([report for report, _ in ranks]), _receipt([receipt for _, receipt in ranks])


def _report(reports: Sequence[Report]) -> Report:
    runs: dict[str, Run] = {}
    for report in reports:
        for run in report.runs:
            runs.setdefault(key_of(run), run)
    lowerer = next((report for report in reports if report.lowerings), reports[0])
    moved: dict[int | None, int] = {
        old: list(runs).index(key_of(run)) for old, run in enumerate(lowerer.runs)
    }
    return dataclasses.replace(
        reports[0],
        runs=tuple(runs.values()),
        failure=next((report.failure for report in reports if report.failure), None),
        sources={path: text for report in reports for path, text in report.sources.items()},
        lowerings=tuple(
            dataclasses.replace(each, run=moved.get(each.run), float_of_run=moved.get(each.float_of_run))
            for each in lowerer.lowerings
        ),
    )


def _receipt(receipts: Sequence[Receipt]) -> Receipt:
    milestones = [receipt.milestone for receipt in receipts]
    return Receipt(
        {path: stamp for receipt in receipts for path, stamp in receipt.files.items()},
        {name: seen for receipt in receipts for name, seen in receipt.environment.items()},
        receipts[0].libraries,
        Milestone(
            max(each.conversions for each in milestones),
            max(each.inputs for each in milestones),
            max(each.elapsed_s for each in milestones),
            lowerings=max(each.lowerings for each in milestones),
            ranks=tuple((each.conversions, each.inputs, each.lowerings) for each in milestones),
            programs=_joined(each.programs for each in milestones),
        ),
        links={path: target for receipt in receipts for path, target in receipt.links.items()},
        writes=Writes(
            _joined(each.writes.written for each in receipts),
            _joined(each.writes.removed for each in receipts),
            _joined(each.writes.renamed_to for each in receipts),
        ),
        precedent=next((each.precedent for each in receipts if each.precedent), None),
    )


def _joined(lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for each in lists for item in each))
