"""Adds the candidates to a conversion whose layers have been measured."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from qdqlint.report import Conversion, weight_formats
from qdqlint.report.layer import FLOAT
from qdqlint.report.messages import MeasureSettings
from qdqlint.worker.analysis.batch_selection import LazyBatches
from qdqlint.worker.analysis.candidate_batches import chosen_seeds, is_large
from qdqlint.worker.analysis.tied_weights import with_free_floats
from qdqlint.worker.analysis.user_functions import running_setting
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.script import load_function
from qdqlint.worker.compare.cross_terms import cross_terms
from qdqlint.worker.compare.format_scores import FormatScores
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.model_pair import ModelPair, Shadows
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.shadows import ShadowRun, rounds_activations


def early_scores(models: ModelPair, measuring: MeasureSettings) -> FormatScores | None:
    """To fill while the layers are measured. Where only weights are rounded, that may spare a pass."""
    if any(map(rounds_activations, models.layers)):
        return None
    shadows = _narrowed(models.shadows({}), models, measuring)
    return FormatScores(models.layers, shadows.ladders) if shadows.ladders else None


def _narrowed(shadows: Shadows, models: ModelPair, measuring: MeasureSettings) -> Shadows:
    shadows.narrow(lambda index, x: weight_formats.allows(measuring.weight_formats, models.layers[index], x))
    return shadows


@dataclass(frozen=True)
class CandidateAnalysis:
    """All ranks must run it together. `batches` are this rank's, by seed."""

    captured: CapturedConversion
    measuring: MeasureSettings
    measurement: Measurement
    batches: Mapping[int, StoredBatch]
    planning: frozenset[int]
    ranks: RankGroup
    progress: Callable[[str, float | None], None]
    scores: FormatScores | None = None

    def added_to(self, result: Conversion) -> Conversion:
        models, calibration = self.captured.models, self.captured.calibration
        found = _narrowed(self._shadows(), models, self.measuring)
        for index, layer in enumerate(result.layers):
            if layer.has_wrong_kernel:
                found.keep_only(index, FLOAT)
        loss = self._loss if self.measuring.loss else None
        seeds = set().union(*self.ranks.gather(list(self.batches)))
        if is_partial := not loss and is_large(result.layers, found):
            scored = set().union(*self.ranks.gather(self.scores.seeds if self.scores else ()))
            seeds = chosen_seeds(result.layers, found, self.planning, seeds, scored)
        shadows = ShadowRun(models, found, loss, is_partial, self.scores)
        self.progress("Calibrating candidates", None)
        shadows.calibrate(calibration if len(calibration) else LazyBatches(list(self.batches.values())))
        own = [seed for seed in self.batches if seed in seeds and shadows.needs(seed)]
        for index, seed in enumerate(own):
            self.progress("Comparing candidates", index / len(own))
            batch, plans = self.batches[seed].load(), seed in self.planning
            if self.measurement.can_probe_candidates:
                shadows.add(batch, seed, result.inputs.batches, plans)
            else:
                shadows.add_without_probes(batch, seed, plans)
        shadows.merge_ranks(self.ranks)
        notes, output, terms = result.notes, self.measurement.output(), None
        if calibration.is_truncated:
            notes += (f"Candidates are calibrated on the first {len(calibration)} batches only.",)
        if output.loss == "squared-error" and self.ranks.size == 1:
            planned = {seed: self.batches[seed].load for seed in sorted(self.planning)}
            terms = cross_terms(models, result.layers, found.ladders, planned)
        allows = partial(weight_formats.allows, self.measuring.weight_formats)
        # Some shadows learn their weight's format only as they run.
        layers = tuple(
            dataclasses.replace(each, candidates=tuple(filter(partial(allows, each), each.candidates)))
            for each in shadows.attach(result.layers, output)
        )
        if unused := weight_formats.unused_note(self.measuring.weight_formats, layers):
            notes += (unused,)
        return dataclasses.replace(result, layers=with_free_floats(layers), notes=notes, cross_terms=terms)

    def _shadows(self) -> Shadows:
        custom: dict[str, Any] = {}
        if self.measuring.candidates:
            with running_setting("candidates"):
                custom = dict(load_function(self.measuring.candidates)())
        with running_setting("candidates") if custom else contextlib.nullcontext():
            return self.captured.models.shadows(custom)

    def _loss(self, reference: Tensor, candidate: Tensor) -> float:
        assert self.measuring.loss
        with running_setting("loss"):
            return float(load_function(self.measuring.loss)(reference, candidate))
