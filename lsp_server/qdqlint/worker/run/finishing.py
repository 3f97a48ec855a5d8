"""What is measured once the script has ended, or has been stopped."""

from __future__ import annotations

from collections.abc import Callable

from qdqlint.report.messages import Depth
from qdqlint.worker.run.fault_guard import FaultGuard
from qdqlint.worker.run.publisher import Publisher
from qdqlint.worker.run.results import RunResults


def finish(results: RunResults, depth: Depth, guard: FaultGuard, publisher: Publisher) -> None:
    """Completes the conversions, then their candidates, then the lowerings, and publishes in between."""
    coordinator, analyses, lowerings = results.coordinator, results.analyses, results.lowerings
    if coordinator:
        publisher.progress("Waiting for the other ranks")
        analyses, lowerings, guard.failure = results.join_ranks(coordinator, guard.failure)

    def measure(work: Callable[[], None], is_shared: bool) -> None:
        """A failure in work that ranks share would leave the others waiting, so it ends them all."""
        earlier = guard.failure
        with guard.measuring():
            work()
        if coordinator and is_shared and (failure := guard.failure) and failure is not earlier:
            publisher.publish()
            coordinator.fail_together(failure)

    for analysis in analyses:
        measure(analysis.finish, results.is_shared(analysis))
    if depth == "candidates":
        publisher.publish(together=True)
        for analysis in analyses:
            measure(analysis.add_candidates, results.is_shared(analysis))
    for work in lowerings.measurements(publisher.progress) if lowerings else ():
        if not coordinator:
            publisher.publish()
        measure(work, is_shared=False)
    publisher.publish(together=True, final=True)
