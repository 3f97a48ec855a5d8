"""The batches that one conversion is compared on: where they come from, and what each may be used for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice

from qdqlint.report import Inputs
from qdqlint.report.messages import MeasureSettings
from qdqlint.report.sample import Sample
from qdqlint.worker.analysis.batch_selection import BatchSelection, LazyBatches, own_share
from qdqlint.worker.analysis.holdout import marked_samples, planning_seeds
from qdqlint.worker.analysis.random_inputs import are_noise
from qdqlint.worker.analysis.user_functions import running_setting
from qdqlint.worker.capture.batches import BatchStore, StoredBatch
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.script import load_function
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.model_pair import PassHook
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass


class ComparedBatches:
    """`start` finds those that are known at the conversion, and `finish` the rest. `take` hands them out.

    All ranks must call the methods that take `ranks` together.
    """

    def __init__(self, captured: CapturedConversion, measuring: MeasureSettings) -> None:
        self._captured = captured
        self._measuring = measuring
        self.selection = BatchSelection(captured.calibration, measuring.batches)
        self.inputs = Inputs("script")
        self._waiting: list[StoredBatch] = []
        self.taken: dict[int, StoredBatch] = {}
        """This rank's, by seed."""
        self.for_output: list[StoredBatch] | None = None
        """This rank's share of the script's calls, where those are not just the taken batches."""
        self.planning: frozenset[int] = frozenset()
        """The seeds of those that plans are chosen on, on all ranks. It is empty until `finish`."""
        self._calibrated: set[int] = set()

    @property
    def are_the_scripts(self) -> bool:
        return self.inputs.origin == "script"

    @property
    def called(self) -> Sequence[StoredBatch]:
        """Those that the script has given the quantized model."""
        return self.selection.called if self.are_the_scripts else ()

    @property
    def of_output(self) -> Sequence[StoredBatch]:
        return list(self.taken.values()) if self.for_output is None else self.for_output

    def start(self) -> None:
        if self._captured.given:
            self.inputs, self._waiting = Inputs("argument"), list(map(StoredBatch.of, self._captured.given))
        elif self._measuring.inputs:
            store = BatchStore(most_bytes=math.inf)
            for batch in self._from_setting(self._measuring.inputs):
                store.add(batch)
            self.inputs, self._waiting = Inputs("setting"), store.stored
        else:
            self._waiting = list(self.selection.first_half)

    def _from_setting(self, function: str) -> Iterator[Batch]:
        with running_setting("inputs"):
            items = islice(load_function(function)(), self._measuring.batches or None)
            for index, item in enumerate(items):
                batch = Batch.of(item).cloned()
                if not index:  # Inputs that do not fit are no fault of ours.
                    float_pass(self._captured.models, batch, 0, PassHook(), gradients=False)
                yield batch

    def take(self) -> dict[int, StoredBatch]:
        """Those that have not been taken yet."""
        waiting, self._waiting = by_seed(self._waiting, taken=self.taken), []
        self.taken |= waiting
        return waiting

    def finish(self, ranks: RankGroup) -> dict[int, StoredBatch]:
        """Takes this rank's share of the rest."""
        if self.are_the_scripts:
            self._waiting += self.selection.second_half()
            self.inputs = dataclasses.replace(self.inputs, sampled=self.selection.is_a_sample)
            if not any(ranks.gather(bool(self._waiting or self.taken))):
                self._waiting = list(map(StoredBatch.of, self._captured.examples))
                self.inputs = Inputs("example" if self._waiting else "none")
        self._waiting = own_share(self._waiting, ranks)
        rest = self.take()
        self._choose_for_output(ranks)
        self._divide(ranks)
        return rest

    def _choose_for_output(self, ranks: RankGroup) -> None:
        def on_all_ranks(batches: Iterable[StoredBatch]) -> set[tuple[bytes, Autocast]]:
            return set().union(*ranks.gather({(each.key, each.batch.autocast) for each in batches}))

        called, measured = on_all_ranks(self.called), on_all_ranks(self.taken.values())
        if called and called != measured:
            self.for_output = own_share(self.called, ranks)

    def _divide(self, ranks: RankGroup) -> None:
        own = [_seed_of(each) for each in (*self.taken.values(), *self.called) if self.is_calibrated(each)]
        self._calibrated = set().union(*ranks.gather(own))
        on_noise = any(ranks.gather(self.is_calibration_noise()))
        measured: set[int] = set().union(*ranks.gather(list(self.taken)))
        self.planning = planning_seeds(measured, self._calibrated, on_noise)

    def is_calibration_noise(self) -> bool:
        sample = self.selection.shuffled or list(self.taken.values())
        return bool(self._captured.description.calibration) and are_noise(LazyBatches(sample))

    def is_calibrated(self, batch: StoredBatch) -> bool:
        return self.are_the_scripts and batch.key in self._captured.calibration.keys

    def count_as_inputs(self, batches: Collection[StoredBatch]) -> None:
        calibrated = sum(map(self.is_calibrated, batches))
        held_out = len(batches) - calibrated
        self.inputs = dataclasses.replace(self.inputs, calibrated=calibrated, held_out=held_out)

    def merge_ranks(self, ranks: RankGroup) -> None:
        by_rank = ranks.gather(self.inputs)
        self.inputs = Inputs(
            self.inputs.origin,
            sum(inputs.calibrated for inputs in by_rank),
            sum(inputs.held_out for inputs in by_rank),
            any(inputs.sampled for inputs in by_rank),
        )

    def marked(self, samples: Mapping[int, Sequence[Sample]]) -> tuple[Sample, ...]:
        """The samples of each seed, with whether they were held back, or fitted to."""
        fitted = None
        if repaired := self._captured.repaired:
            batches = self.taken | by_seed(self.of_output)
            fitted = {seed: repaired.fitted_rows(each.load()) for seed, each in batches.items()}
        return marked_samples(samples, self.planning, self._calibrated, fitted)


def _seed_of(batch: StoredBatch) -> int:
    """A hash of the data, so that neither the order of the batches nor their rank changes a figure."""
    return int.from_bytes(batch.key[:6], "big")


def by_seed(batches: Iterable[StoredBatch], taken: Collection[int] = ()) -> dict[int, StoredBatch]:
    found: dict[int, StoredBatch] = {}
    for batch in batches:
        found[next(x for x in count(_seed_of(batch)) if x not in taken and x not in found)] = batch
    return found
