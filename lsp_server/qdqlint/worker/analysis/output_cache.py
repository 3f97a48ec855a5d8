"""Compares the outputs of a model pair at most once for each batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from qdqlint.worker.analysis.float_outputs import FloatOutputs
from qdqlint.worker.analysis.script_outputs import ScriptOutputs
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.compare.batch_outputs import BatchOutputs, compare_with_quantized
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.model_pair import ModelPair

_MOST_KEPT = 64


class OutputCache:
    """Takes a batch's figures from an earlier pass, or from the script's own calls, or else runs it."""

    def __init__(
        self,
        models: ModelPair,
        float_outputs: FloatOutputs | None = None,
        script: ScriptOutputs | None = None,
    ) -> None:
        self._models = models
        self._float_outputs = float_outputs or FloatOutputs(models)
        self._script = script
        self._kept: dict[bytes, tuple[StoredBatch, BatchOutputs]] = {}

    def keep(self, batch: StoredBatch, compared: BatchOutputs) -> None:
        if self._script:
            self._script.check(batch.key, compared)
        if len(self._kept) < _MOST_KEPT:
            self._kept[batch.key] = batch, compared

    def measured(
        self, by_seed: Mapping[int, StoredBatch], progress: Callable[[float], None] = lambda fraction: None
    ) -> Measurement:
        """The last batch goes first, since it can confirm the script's calls before it."""
        measurement = Measurement(self._models, 1, measures=())
        for index, (seed, batch) in enumerate(reversed(list(by_seed.items()))):
            progress(index / len(by_seed))
            measurement.add_outputs(self._known(batch) or self._run(batch, seed), seed)
        if self._script:
            self._script.keep_confirmed()
        return measurement

    def _run(self, stored: StoredBatch, seed: int) -> BatchOutputs:
        batch = stored.load()
        reference = self._float_outputs.of(batch, seed)
        self.keep(stored, compared := compare_with_quantized(self._models, batch, seed, reference))
        return compared

    def _known(self, batch: StoredBatch) -> BatchOutputs | None:
        kept, compared = self._kept.get(batch.key, (None, None))
        if kept is batch:  # The same data in another call comes with other random numbers.
            return compared
        return self._script.confirmed(batch.key) if self._script else None
