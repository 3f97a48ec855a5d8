"""What a run has converted, compared and lowered so far. Of a call in a loop, the last few are kept."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qdqlint.report import Failure, Location, Report, Run
from qdqlint.report.messages import Request
from qdqlint.worker.ranks import merging
from qdqlint.worker.ranks.board import Standing
from qdqlint.worker.ranks.crew import Crew, first_failure

if TYPE_CHECKING:
    from qdqlint.worker.analysis import Analysis
    from qdqlint.worker.backends.lowerings import Lowerings
    from qdqlint.worker.backends.trail import Trail
    from qdqlint.worker.capture.conversion import Conversion
    from qdqlint.worker.ranks.gloo import LateTeam

_KEPT_OCCURRENCES = 8


class Harvest:
    def __init__(self, request: Request, crew: Crew | None) -> None:
        self._request = request
        self._crew = crew
        self.analyses: list[Analysis] = []
        self.lowerings: Lowerings | None = None
        self._teams: dict[Analysis, LateTeam] = {}
        self._compared: list[Run] = []
        self._occurrences: Counter[Location | None] = Counter()

    def add_conversion(
        self, conversion: Conversion, progress: Callable[[str, float | None], None]
    ) -> Analysis:
        from qdqlint.worker.analysis import Analysis

        request, where = self._request, conversion.run.location
        self._occurrences[where] += 1
        if earlier := [each for each in self.analyses if each.location == where][: 1 - _KEPT_OCCURRENCES]:
            self.analyses.remove(earlier[0])
            self._teams.pop(earlier[0], None)
        team = self._crew.new_team() if self._crew else None
        analysis = Analysis(
            conversion,
            self._occurrences[where],
            request.measuring,
            request.depth,
            progress,
            team,
            request.memory_limit_mb,
        )
        self.analyses.append(analysis)
        if team:
            self._teams[analysis] = team
        return analysis

    def add_comparison(self, run: Run) -> None:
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
        self, crew: Crew, failure: Failure | None
    ) -> tuple[list[Analysis], Lowerings | None, Failure | None]:
        """What is left for this rank to measure, in an order that all ranks share, and any rank's failure."""
        analyses = {merging.key_of(analysis.run): analysis for analysis in self.analyses}
        keys = sorted(analyses)
        standings = crew.muster(Standing("done", tuple(keys), bool(self.lowerings), failure))
        for key in keys:
            members = [rank for rank, each in enumerate(standings) if key in each.conversions]
            self._teams[analyses[key]].form(crew.group(members))
        is_lowered_by_another = any(each.has_lowerings for each in standings[: crew.seat.rank])
        lowerings = None if is_lowered_by_another else self.lowerings
        return [analyses[key] for key in keys], lowerings, first_failure(standings)

    def is_shared(self, analysis: Analysis) -> bool:
        return analysis in self._teams and self._teams[analysis].size > 1

    def added_to(self, report: Report, together: bool) -> Report:
        """`together` says that every rank is here, and that the analyses are merged."""
        crew, runs = self._crew, [analysis.run for analysis in self.analyses]
        if crew and not together:  # A rank has no figures before the merge.
            return dataclasses.replace(report, runs=tuple(run for run in runs if run.inputs.batches))
        runs += [merging.unmerged(run, crew.seat) if crew else run for run in self._compared]
        lowerings = self.lowerings.reported() if self.lowerings else ()
        return dataclasses.replace(report, runs=tuple(runs), lowerings=lowerings)
