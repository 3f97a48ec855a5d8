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
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.fx import Node

from qdqlint.report.lowering import Deviation, Divergence, StageComparison, StageFailure, StageName, Tolerance
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.delegates.registry import missing_compiler
from qdqlint.worker.backends.isolation import NativeError, isolated
from qdqlint.worker.backends.layer_map import LayerMap
from qdqlint.worker.backends.nodes import StaticQParams
from qdqlint.worker.backends.program import Leaves, Program
from qdqlint.worker.backends.stages.boundaries import boundaries_of, counterparts
from qdqlint.worker.backends.stages.deviation import deviation_of, deviation_of_outputs, worst
from qdqlint.worker.backends.stages.executor import StageExecutor
from qdqlint.worker.backends.stages.relowering import relowered

Values = Mapping[Node, Sequence[Any]]
"""The real value of each boundary, batch by batch."""


@dataclass(frozen=True)
class FaultLocator:
    """Names the first layer at which a stage leaves tolerance, or cannot be lowered or run."""

    executor: StageExecutor
    layer_map: LayerMap
    tolerance: Tolerance

    def between_graphs(self, comparison: StageComparison, stage: StageName) -> StageComparison:
        """For two stages that both run in PyTorch, where every node can be read."""
        earlier, later = self.executor.programs[comparison.against], self.executor.programs[stage]
        pairs = counterparts(boundaries_of(earlier, self.layer_map), earlier, later)
        values, outputs = self._recorded(later, list(pairs.values()))
        given = {boundary: values[node] for boundary, node in pairs.items()}
        divergence, own_outputs = self._forced(earlier, given)
        for index, node in enumerate(earlier.outputs):
            if not divergence and isinstance(node, Node):
                expected, found = ([batch[index] for batch in each] for each in (own_outputs, outputs))
                divergence = self._divergence(node, self._worst(node, expected, found))
        if divergence and not pairs:
            return dataclasses.replace(comparison, unlocated="the graph does not say where its ops come from")
        return dataclasses.replace(comparison, divergence=divergence, accumulated=divergence is None)

    def inside_delegates(self, comparison: StageComparison, stage: StageName) -> StageComparison:
        """For a stage that runs natively, against the edge program."""
        seen = comparison.deviation
        assert seen
        if not self._boundaries:
            return dataclasses.replace(comparison, unlocated="the program has no layers")
        try:
            values = self._exposed(stage, self._boundaries)
        except NativeError:  # Some backends cannot return a tensor that they also read.
            return self._bisected(comparison, stage)
        divergence, drifted = self._forced(self.executor.programs["edge"], values)
        if divergence:
            return dataclasses.replace(comparison, divergence=divergence)
        # The layers are sound here. That clears the script's own lowering only if this one drifts as far.
        expected = self.executor.in_pytorch(self.executor.programs["edge"])
        drift = deviation_of_outputs(self.executor.exported, expected, drifted, self.tolerance)
        if not seen.malformed and seen.error <= 2 * drift.error + seen.allowed:
            return dataclasses.replace(comparison, accumulated=True)
        return self._bisected(comparison, stage)

    def failing_layer(self, stage: StageName, failure: StageFailure) -> StageFailure:
        """Puts the failure on the last layer of the shortest prefix of the model that fails too."""
        record, runs = self.executor.record, failure.during == "running"
        if stage not in ("lowered", "serialized") or "edge" not in record.stages or missing_compiler(record):
            return failure

        def fails(outputs: Sequence[Node]) -> bool:
            try:
                self._relower(stage, outputs, runs)
            except NativeError:
                return True
            return False

        last = _bisect(self._boundaries, fails)
        # Where no part of the model can be lowered, a bad option is likelier than a bad first layer.
        if not last or (last is self._boundaries[0] and not failure.site and not runs):
            return failure
        return dataclasses.replace(failure, site=self.layer_map.of(last))

    @cached_property
    def _boundaries(self) -> list[Node]:
        return boundaries_of(self.executor.programs["edge"], self.layer_map)

    def _bisected(self, comparison: StageComparison, stage: StageName) -> StageComparison:
        assert comparison.deviation
        expected, _ = self._recorded(self.executor.programs["edge"], self._boundaries)
        deviations: dict[Node, Deviation] = {}
        # Drift grows along the model, so a prefix counts once it is half as far out as the output.
        bar = max(1.0, _overshoot(comparison.deviation) / 2)

        def diverges(outputs: Sequence[Node]) -> bool:
            last = outputs[-1]
            deviations[last] = self._worst(last, expected[last], self._exposed(stage, outputs)[last])
            return not deviations[last].is_tolerated and _overshoot(deviations[last]) >= bar

        try:
            last = _bisect(self._boundaries, diverges)
        except NativeError as error:
            return dataclasses.replace(
                comparison, unlocated=f"a part of the model cannot be lowered: {error}"
            )
        if not last:
            return dataclasses.replace(comparison, unlocated="the model does not diverge when lowered again")
        return dataclasses.replace(comparison, divergence=self._divergence(last, deviations[last]))

    def _relower(self, stage: StageName, outputs: Sequence[Node], runs: bool = True) -> list[Leaves]:
        def work() -> list[Leaves]:
            record = relowered(self.executor.record, stage, outputs)
            return self.executor.natively(record, stage) if runs else []

        return isolated(work)

    def _exposed(self, stage: StageName, boundaries: Sequence[Node]) -> Values:
        batches = self._relower(stage, boundaries)
        return {boundary: [batch[index] for batch in batches] for index, boundary in enumerate(boundaries)}

    def _recorded(self, program: Program, wanted: Sequence[Node]) -> tuple[Values, list[Leaves]]:
        values: dict[Node, list[Any]] = {node: [] for node in wanted}

        def record(node: Node, value: Any) -> Any:
            if node in values:
                qparams = _rounding_of(node)
                values[node].append(qparams.real(value) if qparams else value.clone())
            return value

        return values, self.executor.in_pytorch(program, record)

    def _forced(self, reference: Program, values: Values) -> tuple[Divergence | None, list[Leaves]]:
        """Runs `reference`. At each boundary it compares its value with the given one, and takes that."""
        deviations: dict[Node, list[Deviation]] = {boundary: [] for boundary in values}

        def force(node: Node, own: Any) -> Any:
            if node not in values:
                return own
            given: Tensor = values[node][len(deviations[node])]
            if given.shape != own.shape:  # A pass has changed the layout, and a later boundary will tell.
                deviations[node].append(Deviation("output"))
                return own
            qparams = _rounding_of(node)
            real = qparams.real(own) if qparams else own
            deviations[node].append(deviation_of(node, real, given, self.tolerance))
            return own.copy_(qparams.stored(given)) if qparams else given.to(own.dtype).clone()

        outputs = self.executor.in_pytorch(reference, force)
        found = (self._divergence(boundary, worst(each)) for boundary, each in deviations.items())
        return next(filter(None, found), None), outputs

    def _worst(self, node: Node, expected: Sequence[Any], found: Sequence[Any]) -> Deviation:
        pairs = zip(expected, found, strict=True)
        return worst(deviation_of(node, want, got, self.tolerance) for want, got in pairs)

    def _divergence(self, node: Node, deviation: Deviation) -> Divergence | None:
        return None if deviation.is_tolerated else Divergence(self.layer_map.of(node), deviation)


def _rounding_of(node: Node) -> StaticQParams | None:
    return StaticQParams.of(node) if nodes.is_quantize(node) else None


def _bisect(boundaries: Sequence[Node], is_bad: Callable[[Sequence[Node]], bool]) -> Node | None:
    """The last boundary of the shortest prefix that is bad."""
    ends = range(len(boundaries))
    index = bisect.bisect_left(ends, True, key=lambda end: is_bad(_last_of(boundaries[: end + 1])))
    return boundaries[index] if index < len(boundaries) else None


def _last_of(boundaries: Sequence[Node]) -> list[Node]:
    """Those of `boundaries` that no later one is computed from."""
    given, read = set(boundaries), set[Node]()
    for node in reversed(boundaries[0].graph.nodes):
        if node in given or node in read:
            read.update(node.all_input_nodes)
    return [boundary for boundary in boundaries if boundary not in read]


def _overshoot(deviation: Deviation) -> float:
    is_finite = deviation.allowed and not deviation.malformed and deviation.error < float("inf")
    return deviation.error / deviation.allowed if is_finite else float("inf")
