"""What a run has converted, compared and lowered so far. Of a call in a loop, the last few are kept."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qdqlint.report import Conversion, Failure, Location, Report
from qdqlint.report.messages import Request
from qdqlint.worker.ranks import merging
from qdqlint.worker.ranks.coordinator import RankCoordinator, first_failure
from qdqlint.worker.ranks.store import RankStatus

if TYPE_CHECKING:
    from qdqlint.worker.analysis.analysis import Analysis
    from qdqlint.worker.backends.lowerings import Lowerings
    from qdqlint.worker.backends.trail import Trail
    from qdqlint.worker.capture.conversion import CapturedConversion
    from qdqlint.worker.ranks.gloo import DeferredRankGroup

_KEPT_OCCURRENCES = 8


class RunResults:
    def __init__(self, request: Request, coordinator: RankCoordinator | None) -> None:
        self._request = request
        self._coordinator = coordinator
        self.analyses: list[Analysis] = []
        self.lowerings: Lowerings | None = None
        self._rank_groups: dict[Analysis, DeferredRankGroup] = {}
        self._compared: list[Conversion] = []
        self._occurrences: Counter[Location | None] = Counter()

    def add_conversion(
        self, captured: CapturedConversion, progress: Callable[[str, float | None], None]
    ) -> Analysis:
        from qdqlint.worker.analysis.analysis import Analysis

        request, where = self._request, captured.description.location
        self._occurrences[where] += 1
        if earlier := [each for each in self.analyses if each.location == where][: 1 - _KEPT_OCCURRENCES]:
            self.analyses.remove(earlier[0])
            self._rank_groups.pop(earlier[0], None)
        ranks = self._coordinator.new_rank_group() if self._coordinator else None
        analysis = Analysis(
            captured,
            self._occurrences[where],
            request.measuring,
            request.depth,
            progress,
            ranks,
            request.memory_limit_mb,
        )
        self.analyses.append(analysis)
        if ranks:
            self._rank_groups[analysis] = ranks
        return analysis

    def add_comparison(self, run: Conversion) -> None:
        self._occurrences[run.location] += 1
        if earlier := [each for each in self._compared if each.location == run.location][
            : 1 - _KEPT_OCCURRENCES
        ]:
            self._compared.remove(earlier[0])
        self._compared.append(dataclasses.replace(run, occurrence=self._occurrences[run.location]))

    def add_lowering(self, earlier: Sequence[Trail], trails: Sequence[Trail]) -> None:
        from qdqlint.worker.backends.lowerings import Lowerings

        self.lowerings = self.lowerings or Lowerings(self._request, self.analyses, _KEPT_OCCURRENCES)
        self.lowerings.extend(earlier, trails)

    def meet(
        self, coordinator: RankCoordinator, failure: Failure | None
    ) -> tuple[list[Analysis], Lowerings | None, Failure | None]:
        """What is left for this rank to measure, in an order that all ranks share, and any rank's failure."""
        analyses = {merging.key_of(analysis.result): analysis for analysis in self.analyses}
        keys = sorted(analyses)
        statuses = coordinator.wait_for_all(RankStatus("done", tuple(keys), bool(self.lowerings), failure))
        for key in keys:
            members = [rank for rank, each in enumerate(statuses) if key in each.conversions]
            self._rank_groups[analyses[key]].form(coordinator.group(members))
        is_lowered_by_another = any(each.has_lowerings for each in statuses[: coordinator.identity.rank])
        lowerings = None if is_lowered_by_another else self.lowerings
        return [analyses[key] for key in keys], lowerings, first_failure(statuses)

    def is_shared(self, analysis: Analysis) -> bool:
        return analysis in self._rank_groups and self._rank_groups[analysis].size > 1

    def added_to(self, report: Report, together: bool) -> Report:
        """`together` says that every rank is here, and that the analyses are merged."""
        coordinator, runs = self._coordinator, [analysis.result for analysis in self.analyses]
        if coordinator and not together:  # A rank has no figures before the merge.
            return dataclasses.replace(report, runs=tuple(run for run in runs if run.inputs.batches))
        runs += [
            merging.unmerged(run, coordinator.identity) if coordinator else run for run in self._compared
        ]
        lowerings = self.lowerings.reported() if self.lowerings else ()
        return dataclasses.replace(report, runs=tuple(runs), lowerings=lowerings)
