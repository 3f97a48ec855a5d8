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
from qdqlint.worker.backends.isolation import NativeError, isolated
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.lowering_record import LoweringRecord
from qdqlint.worker.backends.nodes import StaticQParams
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.backends.stages.boundaries import boundaries_of, counterparts, precision_of, real_value
from qdqlint.worker.backends.stages.deviation import deviation_of, deviation_of_outputs, worst
from qdqlint.worker.backends.stages.executor import StageExecutor
from qdqlint.worker.backends.stages.relowering import last_of, relowered

Values = Mapping[Node, Sequence[Any]]
"""The real value of each boundary, batch by batch."""


@dataclass(frozen=True)
class FaultLocator:
    """Names the first layer at which a stage leaves tolerance, or cannot be lowered or run."""

    record: LoweringRecord
    executor: StageExecutor
    layer_map: LayerMap
    tolerance: Tolerance

    def between_graphs(self, comparison: Comparison, earlier: Program, later: Program) -> Comparison:
        """For two stages that both run in PyTorch, where every node can be read."""
        pairs = counterparts(boundaries_of(earlier, self.layer_map), earlier, later)
        values, outputs = self._recorded(later, list(pairs.values()))
        given = {boundary: values[node] for boundary, node in pairs.items()}
        divergence = self._first(earlier, given, outputs)
        if divergence and not pairs:
            return dataclasses.replace(comparison, unlocated="the graph does not say where its ops come from")
        return dataclasses.replace(comparison, divergence=divergence, accumulated=divergence is None)

    def inside_delegates(self, comparison: Comparison, stage: StageName) -> Comparison:
        """For a stage that runs natively, against the edge program."""
        assert comparison.deviation
        edge = self.record.stages["edge"].program
        boundaries = boundaries_of(edge, self.layer_map)
        if not boundaries:
            return dataclasses.replace(comparison, unlocated="the program has no layers")
        try:
            values = self._exposed(stage, boundaries)
        except NativeError:  # Some backends cannot return a tensor that they also read.
            return self._bisected(comparison, stage, boundaries)
        if divergence := self._first(edge, values, None):
            return dataclasses.replace(comparison, divergence=divergence)
        # The layers are sound here. That clears the script's own lowering only if this one drifts as far.
        expected = self.executor.real_outputs(self.executor.in_pytorch(edge))
        drifted = self.executor.real_outputs(self._forced(edge, values)[1])
        precisions = list(map(precision_of, self.executor.exported.outputs))
        drift = deviation_of_outputs(expected, drifted, precisions, self.tolerance)
        seen = comparison.deviation
        if not seen.malformed and seen.error <= 2 * drift.error + seen.allowed:
            return dataclasses.replace(comparison, accumulated=True)
        return self._bisected(comparison, stage, boundaries)

    def failing_layer(self, stage: StageName, runs: bool) -> tuple[Site, bool] | None:
        """The last layer of the shortest prefix of the model that fails, and whether a shorter one works."""
        boundaries = boundaries_of(self.record.stages["edge"].program, self.layer_map)

        def attempt(outputs: Sequence[Node]) -> None:
            record = relowered(self.record, stage, outputs)
            if runs:
                self.executor.natively(record, stage)

        def fails(outputs: Sequence[Node]) -> bool:
            try:
                isolated(lambda: attempt(outputs))
            except NativeError:
                return True
            return False

        index = _bisect(boundaries, fails)
        return None if index is None else (self.layer_map.of(boundaries[index]), index > 0)

    def _bisected(self, comparison: Comparison, stage: StageName, boundaries: list[Node]) -> Comparison:
        assert comparison.deviation
        expected, _ = self._recorded(self.record.stages["edge"].program, boundaries)
        deviations: dict[Node, Deviation] = {}
        # Drift grows along the model, so a prefix counts once it is half as far out as the output.
        bar = max(1.0, _overshoot(comparison.deviation) / 2)

        def diverges(outputs: Sequence[Node]) -> bool:
            found = self._exposed(stage, outputs)
            last = outputs[-1]
            pairs = zip(expected[last], found[last], strict=True)
            deviations[last] = worst(self._deviation(last, want, got) for want, got in pairs)
            return not deviations[last].is_tolerated and _overshoot(deviations[last]) >= bar

        try:
            index = _bisect(boundaries, diverges)
        except NativeError as error:
            return dataclasses.replace(
                comparison, unlocated=f"a part of the model cannot be lowered: {error}"
            )
        if index is None:
            return dataclasses.replace(comparison, unlocated="the model does not diverge when lowered again")
        divergence = Divergence(self.layer_map.of(boundaries[index]), deviations[boundaries[index]])
        return dataclasses.replace(comparison, divergence=divergence)

    def _exposed(self, stage: StageName, boundaries: Sequence[Node]) -> Values:
        batches = isolated(lambda: self.executor.natively(relowered(self.record, stage, boundaries), stage))
        return {boundary: [batch[index] for batch in batches] for index, boundary in enumerate(boundaries)}

    def _recorded(self, program: Program, wanted: Sequence[Node]) -> tuple[Values, list[Leaves]]:
        values: dict[Node, list[Any]] = {node: [] for node in wanted}

        def record(node: Node, value: Any) -> Any:
            if node in values:
                values[node].append(real_value(node, value).clone())
            return value

        return values, self.executor.in_pytorch(program, record)

    def _first(self, reference: Program, values: Values, outputs: list[Leaves] | None) -> Divergence | None:
        deviations, own_outputs = self._forced(reference, values)
        for boundary in values:
            if not (deviation := worst(deviations[boundary])).is_tolerated:
                return Divergence(self.layer_map.of(boundary), deviation)
        if outputs is None:
            return None
        batches = list(zip(*map(self.executor.real_outputs, (own_outputs, outputs)), strict=True))
        for index, node in enumerate(reference.outputs):
            deviation = worst(self._deviation(node, want[index], got[index]) for want, got in batches)
            if not deviation.is_tolerated and isinstance(node, Node):
                return Divergence(self.layer_map.of(node), deviation)
        return None

    def _forced(self, reference: Program, values: Values) -> tuple[dict[Node, list[Deviation]], list[Leaves]]:
        """Runs `reference`. At each boundary it compares its value with the given one, and takes that."""
        deviations: dict[Node, list[Deviation]] = {boundary: [] for boundary in values}

        def force(node: Node, own: Any) -> Any:
            if node not in values:
                return own
            given: Tensor = values[node][len(deviations[node])]
            if given.shape != own.shape:  # A pass has changed the layout, and a later boundary will tell.
                deviations[node].append(Deviation("output"))
                return own
            deviations[node].append(self._deviation(node, real_value(node, own), given))
            qparams = StaticQParams.of(node) if nodes.is_quantize(node) else None
            return own.copy_(qparams.stored(given)) if qparams else given.to(own.dtype).clone()

        return deviations, self.executor.in_pytorch(reference, force)

    def _deviation(self, node: Any, expected: Any, found: Any) -> Deviation:
        return deviation_of("output", expected, found, precision_of(node), self.tolerance)


def _bisect(boundaries: Sequence[Node], is_bad: Callable[[Sequence[Node]], bool]) -> int | None:
    ends = range(len(boundaries))
    index = bisect.bisect_left(ends, True, key=lambda end: is_bad(last_of(boundaries[: end + 1])))
    return index if index < len(boundaries) else None


def _overshoot(deviation: Deviation) -> float:
    is_finite = deviation.allowed and not deviation.malformed and deviation.error < float("inf")
    return deviation.error / deviation.allowed if is_finite else float("inf")
