"""Finds the layer that makes a stage diverge or fail.

Two integer kernels may round one value differently, and a deep model spreads that over its whole output. So a
layer is only blamed for what it does to the very input that it got in the later stage. A delegate is opaque:
it is lowered again with every layer as an output, and where that hides the fault, bisected.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import Comparison, Deviation, Divergence, Site, StageName, Tolerance
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.bench import Bench
from qdqlint.worker.backends.cuts import counterparts, cuts_of, precision_of, real_value
from qdqlint.worker.backends.deviation import deviation_of, deviation_of_outputs, worst
from qdqlint.worker.backends.isolation import NativeError, isolated
from qdqlint.worker.backends.nodes import Grid
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.backends.relowering import last_of, relowered
from qdqlint.worker.backends.sites import Sites
from qdqlint.worker.backends.trail import Trail

Values = Mapping[Node, Sequence[Any]]
"""The real value of each cut, batch by batch."""


@dataclass(frozen=True)
class Search:
    trail: Trail
    bench: Bench
    sites: Sites
    tolerance: Tolerance

    def between_graphs(self, comparison: Comparison, earlier: Program, later: Program) -> Comparison:
        pairs = counterparts(cuts_of(earlier, self.sites), earlier, later)
        values, outputs = self._recorded(later, list(pairs.values()))
        divergence = self._first(earlier, {cut: values[node] for cut, node in pairs.items()}, outputs)
        if divergence and not pairs:
            return dataclasses.replace(comparison, unlocated="the graph does not say where its ops come from")
        return dataclasses.replace(comparison, divergence=divergence, accumulated=divergence is None)

    def inside_delegates(self, comparison: Comparison, stage: StageName) -> Comparison:
        assert comparison.deviation
        edge = self.trail.steps["edge"].program
        cuts = cuts_of(edge, self.sites)
        if not cuts:
            return dataclasses.replace(comparison, unlocated="the program has no layers")
        try:
            values = self._exposed(stage, cuts)
        except NativeError:  # Some backends cannot return a tensor that they also read.
            return self._bisected(comparison, stage, cuts)
        if divergence := self._first(edge, values, None):
            return dataclasses.replace(comparison, divergence=divergence)
        # The layers are sound here. That clears the script's own lowering only if this one drifts as far.
        expected = self.bench.real_outputs(self.bench.in_pytorch(edge))
        drifted = self.bench.real_outputs(self._forced(edge, values)[1])
        precisions = list(map(precision_of, self.bench.exported.outputs))
        drift, seen = (
            deviation_of_outputs(expected, drifted, precisions, self.tolerance),
            comparison.deviation,
        )
        if not seen.malformed and seen.error <= 2 * drift.error + seen.allowed:
            return dataclasses.replace(comparison, accumulated=True)
        return self._bisected(comparison, stage, cuts)

    def failing_layer(self, stage: StageName, runs: bool) -> tuple[Site, bool] | None:
        """The end of the shortest start of the model that fails too, and whether a shorter one works."""
        cuts = cuts_of(self.trail.steps["edge"].program, self.sites)

        def attempt(outputs: Sequence[Node]) -> None:
            trail = relowered(self.trail, stage, outputs)
            if runs:
                self.bench.natively(trail, stage)

        def fails(outputs: Sequence[Node]) -> bool:
            try:
                isolated(lambda: attempt(outputs))
            except NativeError:
                return True
            return False

        index = _bisect(cuts, fails)
        return None if index is None else (self.sites.of(cuts[index]), index > 0)

    def _bisected(self, comparison: Comparison, stage: StageName, cuts: list[Node]) -> Comparison:
        assert comparison.deviation
        expected, _ = self._recorded(self.trail.steps["edge"].program, cuts)
        deviations: dict[Node, Deviation] = {}
        # Drift grows along the model, so a start of it counts once it is half as far out as the output.
        bar = max(1.0, _overshoot(comparison.deviation) / 2)

        def diverges(outputs: Sequence[Node]) -> bool:
            found = self._exposed(stage, outputs)
            last = outputs[-1]
            pairs = zip(expected[last], found[last], strict=True)
            deviations[last] = worst(self._deviation(last, want, got) for want, got in pairs)
            return not deviations[last].is_tolerated and _overshoot(deviations[last]) >= bar

        try:
            index = _bisect(cuts, diverges)
        except NativeError as error:
            return dataclasses.replace(
                comparison, unlocated=f"a part of the model cannot be lowered: {error}"
            )
        if index is None:
            return dataclasses.replace(comparison, unlocated="the model does not diverge when lowered again")
        divergence = Divergence(self.sites.of(cuts[index]), deviations[cuts[index]])
        return dataclasses.replace(comparison, divergence=divergence)

    def _exposed(self, stage: StageName, cuts: Sequence[Node]) -> Values:
        batches = isolated(lambda: self.bench.natively(relowered(self.trail, stage, cuts), stage))
        return {cut: [batch[index] for batch in batches] for index, cut in enumerate(cuts)}

    def _recorded(self, program: Program, wanted: Sequence[Node]) -> tuple[Values, list[Leaves]]:
        values: dict[Node, list[Any]] = {node: [] for node in wanted}

        def record(node: Node, value: Any) -> Any:
            if node in values:
                values[node].append(real_value(node, value).clone())
            return value

        return values, self.bench.in_pytorch(program, record)

    def _first(self, reference: Program, values: Values, outputs: list[Leaves] | None) -> Divergence | None:
        deviations, own_outputs = self._forced(reference, values)
        for cut in values:
            if not (deviation := worst(deviations[cut])).is_tolerated:
                return Divergence(self.sites.of(cut), deviation)
        if outputs is None:
            return None
        batches = list(zip(*map(self.bench.real_outputs, (own_outputs, outputs)), strict=True))
        for index, node in enumerate(reference.outputs):
            deviation = worst(self._deviation(node, want[index], got[index]) for want, got in batches)
            if not deviation.is_tolerated and isinstance(node, Node):
                return Divergence(self.sites.of(node), deviation)
        return None

    def _forced(self, reference: Program, values: Values) -> tuple[dict[Node, list[Deviation]], list[Leaves]]:
        """Runs `reference`, and at each cut compares its value with the given one and goes on with that."""
        deviations: dict[Node, list[Deviation]] = {cut: [] for cut in values}

        def force(node: Node, own: Any) -> Any:
            if node not in values:
                return own
            given: Tensor = values[node][len(deviations[node])]
            if given.shape != own.shape:  # A pass has changed the layout, and a later cut will tell.
                deviations[node].append(Deviation("output"))
                return own
            deviations[node].append(self._deviation(node, real_value(node, own), given))
            grid = Grid.of(node) if nodes.is_quantize(node) else None
            return own.copy_(grid.stored(given)) if grid else given.to(own.dtype).clone()

        return deviations, self.bench.in_pytorch(reference, force)

    def _deviation(self, node: Any, expected: Any, found: Any) -> Deviation:
        return deviation_of("output", expected, found, precision_of(node), self.tolerance)


def _bisect(cuts: Sequence[Node], is_bad: Callable[[Sequence[Node]], bool]) -> int | None:
    index = bisect.bisect_left(range(len(cuts)), True, key=lambda end: is_bad(last_of(cuts[: end + 1])))
    return index if index < len(cuts) else None


def _overshoot(deviation: Deviation) -> float:
    is_finite = deviation.allowed and not deviation.malformed and deviation.error < float("inf")
    return deviation.error / deviation.allowed if is_finite else float("inf")
