"""Makes one report of the ranks' reports. The figures in them are merged already."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence

from qdqlint.report import Conversion, Report
from qdqlint.report.messages import Milestone, RunMetadata, Writes
from qdqlint.worker.ranks.store import RankIdentity


def key_of(run: Conversion) -> str:
    """The same on every rank, though machines may keep the project in different folders."""
    where = run.location
    place = f"{os.path.basename(where.path)}:{where.line}:{where.call_end}" if where else ""
    return f"{place}#{run.occurrence}"


def unmerged(run: Conversion, identity: RankIdentity) -> Conversion:
    note = f"These figures are those of rank {identity.rank} alone, out of {identity.size} ranks."
    return dataclasses.replace(run, notes=(*run.notes, note)) if identity.size > 1 else run


def merged(ranks: Sequence[tuple[Report, RunMetadata]]) -> tuple[Report, RunMetadata]:
    return _report([report for report, _ in ranks]), _metadata([metadata for _, metadata in ranks])


def _report(reports: Sequence[Report]) -> Report:
    runs: dict[str, Conversion] = {}
    for report in reports:
        for run in report.conversions:
            runs.setdefault(key_of(run), run)
    lowerer = next((report for report in reports if report.lowerings), reports[0])
    moved: dict[int | None, int] = {
        old: list(runs).index(key_of(run)) for old, run in enumerate(lowerer.conversions)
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


def _metadata(by_rank: Sequence[RunMetadata]) -> RunMetadata:
    milestones = [metadata.milestone for metadata in by_rank]
    return RunMetadata(
        {path: stamp for metadata in by_rank for path, stamp in metadata.files.items()},
        {name: seen for metadata in by_rank for name, seen in metadata.environment.items()},
        by_rank[0].libraries,
        Milestone(
            max(each.conversions for each in milestones),
            max(each.inputs for each in milestones),
            max(each.elapsed_s for each in milestones),
            lowerings=max(each.lowerings for each in milestones),
            ranks=tuple((each.conversions, each.inputs, each.lowerings) for each in milestones),
            programs=_joined(each.programs for each in milestones),
        ),
        links={path: target for metadata in by_rank for path, target in metadata.links.items()},
        writes=Writes(
            _joined(each.writes.written for each in by_rank),
            _joined(each.writes.removed for each in by_rank),
            _joined(each.writes.renamed_to for each in by_rank),
        ),
        precedent=next((each.precedent for each in by_rank if each.precedent), None),
    )


def _joined(lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for each in lists for item in each))
