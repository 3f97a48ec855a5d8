"""Compares stages of one model by their outputs, and tells a change from the noise of arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qdqlint.report.figures import EXACT_DB
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.tensors import Batch, Outputs, as_called, is_dense
from qdqlint.worker.compare.tokens import Signature, Tokens
from qdqlint.worker.history.digests import Member
from qdqlint.worker.history.stages import LayerCall, ModelStage, VersionStage, Visit

SAME_DB = 80.0
"""Two stages this close can stand in for each other in any figure."""
_NOISE_MARGIN_DB = 10.0
_REPEATS = 4
"""A kernel that reads uninitialized memory often finds the same values there twice."""
_ALWAYS_MATTERS_DB = 40.0
_NEVER_MATTERS_DB = 60.0
_BELOW_ROUNDING_DB = 10.0
"""Between those two, a change matters if it has a tenth of the energy of the model's rounding error."""


class OutputComparer:
    """Runs each stage at most once on the last of `batches`, which is the least likely to be the example.

    `rounding_db` is what rounding alone leaves of the output.
    """

    def __init__(self, batches: Sequence[Batch], signature: Signature, rounding_db: float | None) -> None:
        self._batches, self._signature = batches, signature
        self.batch = batches[len(batches) - 1]
        matters_db = _NEVER_MATTERS_DB if rounding_db is None else rounding_db + _BELOW_ROUNDING_DB
        self._matters_db = min(max(matters_db, _ALWAYS_MATTERS_DB), _NEVER_MATTERS_DB)
        self._cache: dict[ModelStage, Outputs] = {}

    def sqnr_db(self, before: ModelStage, after: ModelStage) -> float | None:
        """None where the two have no output in common."""
        if before == after:
            return EXACT_DB
        return _sqnr_db(self._cached(before), self._cached(after))

    def differ(self, before: ModelStage, after: ModelStage) -> bool:
        found = self.sqnr_db(before, after)
        return found is not None and found < SAME_DB

    def over_all_batches(self, reference: ModelStage, stages: Sequence[ModelStage]) -> list[float | None]:
        sums = {stage: OutputSums(detailed=False) for stage in stages}
        for batch in self._batches:
            expected = self._outputs(reference, batch)
            for stage, each in sums.items():
                each.add(expected, self._outputs(stage, batch))
        errors = (sums[stage].total.error() for stage in stages)
        return [error.sqnr_db if error else None for error in errors]

    def is_change(self, before: ModelStage, after: ModelStage) -> bool:
        """Whether they differ by enough to matter, and by more than `before` does from itself."""
        found = self.sqnr_db(before, after)
        return found is not None and found < self._matters_db and found < self.noise_db(before)

    def varies_by(self, stage: ModelStage, sqnr_db: float) -> bool:
        """Whether it is about that far from itself in another run with the same seed."""
        repeats = (_sqnr_db(self._cached(stage), self._outputs(stage, self.batch)) for _ in range(_REPEATS))
        return any(each is not None and each < min(SAME_DB, sqnr_db + _NOISE_MARGIN_DB) for each in repeats)

    def noise_db(self, stage: ModelStage) -> float:
        """How far off another order of the same arithmetic may be, or other draws of its random numbers.

        It is measured, since half precision, cancellation and depth each move it by tens of dB.
        """
        found = _sqnr_db(self._cached(stage), self._outputs(stage, self._unseeded, seed=1, visit=_jittered))
        return min(_NEVER_MATTERS_DB, (EXACT_DB if found is None else found) - _NOISE_MARGIN_DB)

    def state(self, stage: VersionStage) -> list[Member]:
        """What a call changes in the model. It costs no pass if it is asked before any comparison."""
        with as_called(0, self.batch):
            output, members = stage.run_and_state(self.batch)
        self._cache[stage] = Tokens(self._signature, self.batch).compared(output)
        return members

    def is_random(self, stage: ModelStage) -> bool:
        found = _sqnr_db(self._cached(stage), self._outputs(stage, self._unseeded, seed=1))
        return found is not None and found < SAME_DB

    @property
    def _unseeded(self) -> Batch:
        return replace(self.batch, random_state=None)

    def _cached(self, stage: ModelStage) -> Outputs:
        if stage not in self._cache:
            self._cache[stage] = self._outputs(stage, self.batch)
        return self._cache[stage]

    def _outputs(self, stage: ModelStage, batch: Batch, seed: int = 0, visit: Visit | None = None) -> Outputs:
        with as_called(seed, batch):
            return Tokens(self._signature, batch).compared(stage.run(batch, visit))


def _sqnr_db(expected: Outputs, found: Outputs) -> float | None:
    sums = OutputSums(detailed=False)
    sums.add(expected, found)
    error = sums.total.error()
    return error.sqnr_db if error else None


def _jittered(call: LayerCall, output: Tensor) -> Tensor:
    """Moves each value by about one unit in its last place."""
    if type(output) is not Tensor or not output.is_floating_point() or not is_dense(output):
        return output
    factors = 1 + torch.finfo(output.dtype).eps * torch.randn_like(output, dtype=torch.float32).clamp(-1, 1)
    return (output * factors).to(output.dtype)
