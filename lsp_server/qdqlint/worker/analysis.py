"""The comparison of one conversion, on inputs that arrive before and after it."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from qdqlint.report import Inputs, Run
from qdqlint.report.messages import Depth, Measuring
from qdqlint.worker.capture.batches import content_key, size_in_bytes
from qdqlint.worker.capture.conversion import Conversion
from qdqlint.worker.capture.script import load_function
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.randomness import is_noise, repeats_tokens
from qdqlint.worker.compare.shadows import ShadowRun
from qdqlint.worker.compare.stages import TrainedStage
from qdqlint.worker.compare.subject import Tap
from qdqlint.worker.compare.team import Alone, Team
from qdqlint.worker.compare.tensors import Batch, same_randomness

_BYTES_PER_BATCH = 32 << 20
"""The compared batches may take this much on average, and there is always at least one."""
_NO_INPUTS = (
    "The script gave the model no input, so only weight error is measured. "
    'Set `inputs = "file.py:function"` to a function that returns some batches.'
)


class UserCodeError(Exception):
    """A function that the settings name has failed."""


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Shields the script's random numbers and warnings from our passes, and our passes from its modes."""
    state = random.getstate()
    try:
        with torch.inference_mode(False), torch.no_grad(), same_randomness(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def _setting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserCodeError(f"The `{name}` setting failed: {type(error).__name__}: {error}") from error


class Analysis:
    """Half of the batches are calibration's and are measured at once, so that a later crash leaves results.

    The others are the first new ones that the script gives to the quantized model, or more of calibration's.
    """

    def __init__(
        self,
        conversion: Conversion,
        occurrence: int,
        measuring: Measuring,
        depth: Depth,
        progress: Callable[[str, float | None], None],
        team: Team | None = None,
    ) -> None:
        self.conversion = conversion
        self._team = team or Alone()
        self._measuring = measuring
        self._progress = progress
        self.location = conversion.run.location
        self._described = dataclasses.replace(conversion.run, occurrence=occurrence)
        self.run: Run = self._described

        self._order = random.Random(0).sample(range(len(conversion.calibration)), len(conversion.calibration))
        self._first_half = min(len(self._order), measuring.batches // 2)
        self._held_out: dict[bytes, Batch] = {}
        self.batches: list[Batch] = []
        self._inputs = Inputs("script")
        self._bytes_left = measuring.batches * _BYTES_PER_BATCH
        self._finished = False
        planned = min(measuring.batches, len(self._order) or len(conversion.given) or 1)
        self._measurement = Measurement(conversion.subject, planned, per_layer=depth != "output")
        self._trained = TrainedStage(conversion.subject, conversion.fake_quantized)

    def start(self) -> None:
        if self.conversion.given or self._measuring.inputs:
            self._inputs = Inputs("argument" if self.conversion.given else "setting")
            for batch in self.conversion.given or self._from_setting():
                self._add(batch, calibrated=False)
            self.finish()
            return
        for index in self._order[: self._first_half]:
            self._add(self.conversion.calibration[index], calibrated=True)
        self._update()

    def _from_setting(self) -> Iterator[Batch]:
        assert self._measuring.inputs
        with _setting("inputs"):
            for item in islice(load_function(self._measuring.inputs)(), self._measuring.batches):
                batch = Batch.of(item).cloned()
                if not self.batches:  # Inputs that do not fit are no fault of ours.
                    self.conversion.subject.run_float(batch, Tap())
                yield batch

    def wants_inputs(self) -> bool:
        room = self._measuring.batches - self._first_half - len(self._held_out)
        return not self._finished and room > 0 and (self._bytes_left > 0 or not self._held_out)

    def offer(self, batch: Batch) -> bool:
        key = content_key(batch)
        if key in self._held_out or key in self.conversion.calibration:
            return False
        self._held_out[key] = batch
        self._bytes_left -= size_in_bytes(batch)
        return True

    def finish(self) -> None:
        if self._finished:
            return
        sampled = self._inputs.origin == "script" and not self.wants_inputs()
        self._finished = True
        if self._inputs.origin == "script":
            self._add_the_rest(sampled)
        self._progress("Confirming the worst layers", None)
        self._measurement.confirm(self.batches)
        self._update()
        self._add_metric()

    def _add_the_rest(self, sampled: bool) -> None:
        calibration = self.conversion.calibration
        for batch in self._held_out.values():
            self._add(batch, calibrated=False)
        for index in self._order[self._first_half :]:
            if len(self.batches) < self._measuring.batches and self._bytes_left > 0:
                self._add(calibration[index], calibrated=True)
        self._inputs = dataclasses.replace(
            self._inputs, sampled=sampled or self._inputs.calibrated < calibration.count
        )
        if not self.batches:
            self._inputs = Inputs("example" if self.conversion.examples else "none")
            for batch in self.conversion.examples:
                self._add(batch, calibrated=False)

    def _add(self, batch: Batch, calibrated: bool) -> None:
        self._progress("Comparing the models", min(1.0, len(self.batches) / self._measuring.batches))
        self._measurement.add(batch)
        self._trained.add(batch, seed=len(self.batches))
        self.batches.append(batch)
        if calibrated:
            self._bytes_left -= size_in_bytes(batch)
        self._inputs = dataclasses.replace(
            self._inputs,
            calibrated=self._inputs.calibrated + calibrated,
            held_out=self._inputs.held_out + (not calibrated),
        )

    def _update(self) -> None:
        calibration = self._described.calibration
        if calibration:
            used = self.batches[: self._first_half] if self._inputs.origin == "script" else []
            used = used or [self.conversion.calibration[index] for index in self._order[:2]] or self.batches
            noise = is_noise(used) and not any(map(repeats_tokens, used))
            calibration = dataclasses.replace(calibration, noise=noise)
        notes = [*self._described.notes, *self._measurement.notes(), *self._trained.notes()]
        if self._finished and not self.batches:
            notes.append(_NO_INPUTS)
        self.run = dataclasses.replace(
            self._described,
            output=self._trained.attach(self._measurement.output()),
            layers=self._measurement.layers(),
            calibration=calibration,
            inputs=self._inputs,
            notes=tuple(notes),
        )

    def _add_metric(self) -> None:
        if not self._measuring.metric:
            return
        self._progress("Evaluating the metric", None)
        with _setting("metric"):
            metric = load_function(self._measuring.metric)
            before, after = (float(metric(model)) for model in self.conversion.runnable())
        output = dataclasses.replace(self.run.output, float_metric=before, quantized_metric=after)
        self.run = dataclasses.replace(self.run, output=output)

    def add_candidates(self) -> None:
        if not self.batches or (self.run.calibration and self.run.calibration.fault):
            return
        custom: dict[str, Any] = {}
        if self._measuring.candidates:
            with _setting("candidates"):
                custom = dict(load_function(self._measuring.candidates)())
        subject, calibration = self.conversion.subject, self.conversion.calibration
        with _setting("candidates") if custom else contextlib.nullcontext():
            shadows = ShadowRun(
                subject, subject.shadows(custom), self._loss if self._measuring.loss else None
            )
        self._progress("Calibrating candidates", None)
        shadows.calibrate(calibration if len(calibration) else self.batches)
        for index, batch in enumerate(self.batches):
            self._progress("Comparing candidates", index / len(self.batches))
            shadows.add(batch, index, len(self.batches))
        notes = self.run.notes
        if calibration.is_truncated:
            notes += (f"Candidates are calibrated on the first {len(calibration)} batches only.",)
        self.run = dataclasses.replace(
            self.run, layers=shadows.attach(self.run.layers, self.run.output.sqnr_db), notes=notes
        )

    def _loss(self, reference: torch.Tensor, candidate: torch.Tensor) -> float:
        assert self._measuring.loss
        with _setting("loss"):
            return float(load_function(self._measuring.loss)(reference, candidate))
