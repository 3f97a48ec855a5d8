"""Makes one report of the ranks' reports. The figures in them are merged already."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence

from qdqlint.report import Conversion, Report
from qdqlint.report.messages import Milestone, RunMetadata, Writes
from qdqlint.worker.ranks.store import RankIdentity


def key_of(conversion: Conversion) -> str:
    """The same on every rank, though machines may keep the project in different folders."""
    where = conversion.location
    place = f"{os.path.basename(where.path)}:{where.line}:{where.call_end}" if where else ""
    return f"{place}#{conversion.occurrence}"


def unmerged(conversion: Conversion, identity: RankIdentity) -> Conversion:
    note = f"These figures are those of rank {identity.rank} alone, out of {identity.size} ranks."
    notes = (*conversion.notes, note)
    return dataclasses.replace(conversion, notes=notes) if identity.size > 1 else conversion


def merged_report(reports: Sequence[Report]) -> Report:
    conversions: dict[str, Conversion] = {}
    for report in reports:
        for conversion in report.conversions:
            conversions.setdefault(key_of(conversion), conversion)
    lowerer = next((report for report in reports if report.lowerings), reports[0])
    keys = list(conversions)
    moved: dict[int | None, int] = dict(enumerate(keys.index(key_of(each)) for each in lowerer.conversions))
    return dataclasses.replace(
        reports[0],
        runs=tuple(conversions.values()),
        failure=next((report.failure for report in reports if report.failure), None),
        sources={path: text for report in reports for path, text in report.sources.items()},
        lowerings=tuple(
            dataclasses.replace(each, run=moved.get(each.run), float_of_run=moved.get(each.float_of_run))
            for each in lowerer.lowerings
        ),
    )


def merged_metadata(by_rank: Sequence[RunMetadata]) -> RunMetadata:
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
            uses=max(each.uses for each in milestones),
            uses_by_rank=tuple(each.uses for each in milestones),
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
