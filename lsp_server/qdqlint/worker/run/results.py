"""What a run has converted, compared and lowered so far."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qdqlint.report import Conversion, Failure, Location, Report
from qdqlint.report.chains import with_its_reference
from qdqlint.report.messages import Milestone, Request
from qdqlint.worker import capture
from qdqlint.worker.capture.loaded_models import LoadedModels
from qdqlint.worker.ranks import merging
from qdqlint.worker.ranks.coordinator import RankCoordinator, first_failure
from qdqlint.worker.ranks.store import RankStatus

if TYPE_CHECKING:
    from qdqlint.worker.analysis.analysis import Analysis
    from qdqlint.worker.backends.lowering_record import LoweringRecord
    from qdqlint.worker.backends.lowerings import Lowerings
    from qdqlint.worker.capture.conversion import CapturedConversion
    from qdqlint.worker.history.conclusions import Histories
    from qdqlint.worker.history.model_record import ModelRecord

_KEPT_OCCURRENCES = 8


class RunResults:
    """The run's conversions and lowerings. Of a call in a loop, the last few are kept."""

    def __init__(self, request: Request, coordinator: RankCoordinator | None) -> None:
        self._request = request
        self.coordinator = coordinator
        self.analyses: list[Analysis] = []
        self.lowerings: Lowerings | None = None
        self.histories: Histories | None = None
        self.milestone = Milestone()
        self._compared: list[Conversion] = []
        self._occurrences: Counter[Location | None] = Counter()

    def add_conversion(
        self, captured: CapturedConversion, progress: Callable[[str, float | None], None]
    ) -> Analysis:
        from qdqlint.worker.analysis.analysis import Analysis

        request, where = self._request, captured.description.location
        self._occurrences[where] += 1
        earlier = [each for each in self.analyses if each.result.location == where]
        if len(earlier) >= _KEPT_OCCURRENCES:
            self.analyses.remove(earlier[0])
        occurrence, limit_mb = self._occurrences[where], request.memory_limit_mb
        analysis = Analysis(captured, occurrence, request.measuring, request.depth, progress, limit_mb)
        self.analyses.append(analysis)
        return analysis

    def withdraw(self, models: Sequence[object]) -> None:
        for analysis in [x for x in self.analyses if any(x.captured.quantized is each for each in models)]:
            self.analyses.remove(analysis)
            if self._occurrences[analysis.result.location] == analysis.result.occurrence:
                self._occurrences[analysis.result.location] -= 1

    def follow(self, analysis: Analysis) -> ModelRecord | None:
        from qdqlint.worker.history.conclusions import Histories

        self.histories = self.histories or Histories(self.analyses)
        return self.histories.follow(analysis)

    def token_batches(self) -> tuple[str, ...]:
        """Only a run that converts one model has them, since they do not name it."""
        if self.coordinator or self.milestone.conversions != 1 or len(self.analyses) != 1:
            return ()
        from qdqlint.worker.analysis.token_batches import as_json

        return as_json(self.analyses[0].offered)

    def add_comparison(self, conversion: Conversion) -> None:
        where = conversion.location
        self._occurrences[where] += 1
        earlier = [each for each in self._compared if each.location == where]
        if len(earlier) >= _KEPT_OCCURRENCES:
            self._compared.remove(earlier[0])
        self._compared.append(dataclasses.replace(conversion, occurrence=self._occurrences[where]))

    def add_lowering(self, earlier: Sequence[LoweringRecord], records: Sequence[LoweringRecord]) -> None:
        from qdqlint.worker.backends.lowerings import Lowerings

        self.lowerings = self.lowerings or Lowerings(self._request, self.analyses, _KEPT_OCCURRENCES)
        self.lowerings.extend(earlier, records)

    def join_ranks(
        self, coordinator: RankCoordinator, failure: Failure | None
    ) -> tuple[list[Analysis], Lowerings | None, Failure | None]:
        """What is left for this rank to measure, in an order that all ranks share, and any rank's failure."""
        analyses = {merging.key_of(analysis.result): analysis for analysis in self.analyses}
        keys = sorted(analyses)
        statuses = coordinator.wait_for_all(RankStatus("done", tuple(keys), bool(self.lowerings), failure))
        for key in keys:
            members = [rank for rank, each in enumerate(statuses) if key in each.conversions]
            analyses[key].ranks = coordinator.group(members)
        is_lowered_by_another = any(each.has_lowerings for each in statuses[: coordinator.identity.rank])
        lowerings = None if is_lowered_by_another else self.lowerings
        return [analyses[key] for key in keys], lowerings, first_failure(statuses)

    def added_to(self, report: Report, together: bool) -> Report:
        """`together` says that every rank is here, and that the analyses are merged."""
        coordinator, histories = self.coordinator, self.histories
        conversions = histories.results() if histories else [analysis.result for analysis in self.analyses]
        if coordinator and not together:  # A rank has no figures before the merge.
            measured = (each for each in conversions if each.inputs.batches)
            return dataclasses.replace(report, runs=tuple(measured))
        for each in self._compared:
            conversions.append(merging.unmerged(each, coordinator.identity) if coordinator else each)
        conversions = conversions or list(capture.state().part(LoadedModels).values())
        reported = self.lowerings.reported() if self.lowerings else ()
        lowerings = tuple(with_its_reference(each, conversions) for each in reported)
        return dataclasses.replace(report, runs=tuple(conversions), lowerings=lowerings)
