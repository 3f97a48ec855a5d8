"""The comparison of one conversion, on inputs that arrive before and after it."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from qdqlint.report import Conversion, Layer
from qdqlint.report.history import History
from qdqlint.report.messages import MEASURES, Depth, MeasureSettings
from qdqlint.report.size_limits import MOST_LAYERS
from qdqlint.worker.analysis.batch_selection import LazyBatches
from qdqlint.worker.analysis.candidates import CandidateAnalysis, early_scores
from qdqlint.worker.analysis.compared_batches import ComparedBatches, by_seed
from qdqlint.worker.analysis.compute_budget import ComputeBudget
from qdqlint.worker.analysis.evidence import with_evidence
from qdqlint.worker.analysis.fitted_inputs import described, fitted_notes
from qdqlint.worker.analysis.float_outputs import FloatOutputs
from qdqlint.worker.analysis.inventory import with_inventory
from qdqlint.worker.analysis.output_cache import OutputCache
from qdqlint.worker.analysis.repair_options import with_options
from qdqlint.worker.analysis.script_outputs import ScriptOutputs
from qdqlint.worker.analysis.tied_weights import with_ties
from qdqlint.worker.analysis.user_functions import running_setting
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.failures import UserCodeError
from qdqlint.worker.capture.script import load_function
from qdqlint.worker.compare.format_scores import FormatScores
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.qat_stage import QatStage
from qdqlint.worker.compare.rank_group import RankGroup, SingleRank
from qdqlint.worker.compare.tensors import Batch

_WORTH_EARLY_FIGURES_S = 0.5
_WORTH_A_PREVIEW_MACS = 1e9
_OF_THE_CONVERSION = (
    "wiped",
    "float_metric",
    "quantized_metric",
    "converted_against_fake",
    "fake_against_float",
)
"""The fields of an output that another comparison of it leaves as they are."""
_UNLIKE_MODELS = "The ranks hold different models, so these are the figures of rank 0 alone."
_FEWER_BATCHES = (
    "The model is large, so its layers are measured on {} of the {} batches, and its output on all. "
    "`--batches all` measures both on every batch."
)
_NO_INPUTS = (
    "qdqlint saw no call of the model that it can replay, so only weight error is measured. It does not see "
    "calls of `forward` or other methods, nor those in compiled code. "
    'Set `inputs = "file.py:function"` to a function that returns some batches.'
)


class Analysis:
    """Measures one conversion, and keeps its latest figures in `result`.

    `start` measures calibration's batches at once, so that a later crash leaves results. `offer` takes the
    inputs that the script goes on to give the quantized model, and `finish` measures those. With several
    ranks all work waits for `finish`, which like `add_candidates` all ranks must call together.
    """

    def __init__(
        self,
        captured: CapturedConversion,
        occurrence: int,
        measuring: MeasureSettings,
        depth: Depth,
        progress: Callable[[str, float | None], None],
        memory_limit_mb: int | None = None,
    ) -> None:
        if (layers := len(captured.description.layers)) > MOST_LAYERS:
            raise UserCodeError(
                f"The model has {layers:,} layers, and qdqlint takes at most {MOST_LAYERS:,}."
            )
        self.captured = captured
        self.ranks: RankGroup = SingleRank()
        """Those that made this conversion. They are only known once the script is over on all."""
        self.on_early_figures: Callable[[], None] | None = None
        """Called when `result` has the first batch's figures, even rough ones, if more will take a while."""
        self._measuring = measuring
        self._progress = progress
        self._described = dataclasses.replace(
            captured.description, occurrence=occurrence, repairs=described(captured.repaired)
        )
        self.result: Conversion = self._described

        self._batches = ComparedBatches(captured, measuring)
        count = len(captured.calibration)
        self._calibration_batches = min(count, measuring.batches or count)
        self._detailed: list[StoredBatch] = []
        """The batches that the layers are measured on."""
        self._finished = False
        self._is_trial = depth == "output"
        self._has_candidates = depth == "candidates"
        self._scores: FormatScores | None = None
        measures = () if self._is_trial else measuring.measures
        self._measurement = Measurement(captured.models, 1, measures, memory_limit_mb)
        self._of_all_batches = self._measurement
        """Another one, of the output alone, where the layers are measured on fewer batches."""
        self._qat = QatStage(captured.models, captured.fake_quantized)
        self._budget = ComputeBudget(captured.quantized, depth, measuring.batches)
        may_skip = self._budget.may_skip
        float_outputs = FloatOutputs(captured.models, keeps=may_skip)
        self.script_outputs = ScriptOutputs(captured, float_outputs, self.wants_inputs) if may_skip else None
        self._outputs = OutputCache(captured.models, float_outputs, self.script_outputs)

    @property
    def batches(self) -> Sequence[Batch]:
        """Those that this rank has compared."""
        return LazyBatches(list(self._batches.taken.values()))

    @property
    def called(self) -> Sequence[StoredBatch]:
        """The batches that the script has given the quantized model."""
        return self._batches.called

    @property
    def offered(self) -> Sequence[StoredBatch]:
        """Those that `offer` has taken, in order."""
        return self._batches.selection.offered.stored

    @property
    def output_batches(self) -> Sequence[StoredBatch]:
        """Those that this rank compares the output on, once the analysis has finished."""
        return self._batches.of_output

    def start(self, waits_for_ranks: bool = False) -> None:
        self._batches.start()
        if waits_for_ranks:
            self._measurement.add_weights()
            return
        if self._batches.are_the_scripts:
            self._add_batches(self._batches.take(), self._calibration_batches, share=0.5)
            self._update()
        else:
            self.finish()

    def wants_inputs(self) -> bool:
        return not self._finished and self._batches.are_the_scripts and self._batches.selection.has_room

    def offer(self, batch: Batch) -> bool:
        return self._batches.selection.offer(batch)

    def finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        self._agree_on_the_model()
        waiting = self._batches.finish(self.ranks)
        if self.script_outputs:
            self.script_outputs.close()
        self._add_batches(waiting, planned=sum(self.ranks.gather(len(self._batches.taken))))
        self._merge_ranks()
        self._compare_remaining_outputs()
        if not self._is_trial:
            self._progress("Confirming the worst layers", None)
            self._measurement.confirm(LazyBatches(self._detailed), is_frugal=self._is_bounded)
        self._update()
        self.result = dataclasses.replace(self.result, layers=with_ties(self.result.layers, self.captured))
        if not self._is_trial:
            self.result = with_evidence(self.result, self.captured, self.batches, self.ranks)
        self.result = with_inventory(self.result, self.captured, () if self._is_trial else self.batches)
        self.add_metric(self.captured.runnable)

    def add_repairs(self) -> None:
        """Once the history is concluded, which tells whether the weights are still the conversion's."""
        notes = fitted_notes(self.result, by_seed(self.output_batches))
        self.result = dataclasses.replace(self.result, notes=(*self.result.notes, *notes))
        if not (self._is_trial or self.result.history.is_loaded):
            repairs = with_options(self.result, self.captured, self.called or self.output_batches)
            self.result = dataclasses.replace(self.result, repairs=repairs)

    @property
    def _is_bounded(self) -> bool:
        return self._of_all_batches is not self._measurement

    def _compare_remaining_outputs(self) -> None:
        if any(self.ranks.gather(len(self._detailed) < len(self._batches.taken))):
            progress = partial(self._progress, "Comparing the outputs")
            self._of_all_batches = self._outputs.measured(self._batches.taken, progress)
            self._of_all_batches.merge_ranks(self.ranks)

    def forget_figures(self, inputs_of: Analysis) -> None:
        """A checkpoint has replaced the weights and the scales that were measured."""
        notes, layers = self._described.notes, tuple(map(_without_scales, self._described.layers))
        self._batches.for_output = list(inputs_of.output_batches)
        self.result = dataclasses.replace(
            self._described,
            layers=layers,
            calibration=None,
            inputs=inputs_of.result.inputs,
            notes=notes,
            inventory=self.result.inventory,
        )

    def conclude(self, history: History, notes: Sequence[str]) -> None:
        self.result = dataclasses.replace(self.result, history=history, notes=(*self.result.notes, *notes))

    def compare_on_calls(self) -> None:
        if self._batches.for_output is not None:
            self.compare_outputs(self.captured.models)

    def compare_outputs(self, models: ModelPair) -> None:
        """Takes the output's figures from these models. The layers' stay those of the conversion alone."""
        outputs = self._outputs if models is self.captured.models else OutputCache(models)
        measurement = outputs.measured(by_seed(self.output_batches))
        measurement.merge_ranks(self.ranks)
        count, new, old = (
            sum(self.ranks.gather(len(self._batches.for_output or ()))),
            measurement.output(),
            self.result.output,
        )
        if new.total:
            kept = {name: getattr(old, name) for name in _OF_THE_CONVERSION}
            history = dataclasses.replace(self.result.history, called_batches=count * bool(self.called))
            earlier = self._of_all_batches.samples() if models is self.captured.models else {}
            samples = self._batches.marked(earlier | measurement.samples())
            self.result = dataclasses.replace(
                self.result, output=dataclasses.replace(new, **kept), history=history, samples=samples
            )

    def take_fingerprint_from(self, models: ModelPair) -> None:
        """For where a repair has rescaled the pair's float model, which is inexact in half precision."""
        fingerprint = OutputCache(models).measured(self._batches.taken).fingerprint()
        self.result = dataclasses.replace(self.result, fingerprint=fingerprint)

    def _agree_on_the_model(self) -> None:
        names = [layer.fqn for layer in self._described.layers]
        if any(others != names for others in self.ranks.gather(names)):
            self.ranks = SingleRank()
            self._described = dataclasses.replace(self._described, notes=(*self.result.notes, _UNLIKE_MODELS))

    def _add_batches(self, new: dict[int, StoredBatch], planned: int, share: float = 1.0) -> None:
        """Measures the layers on as many as this `share` of the budget allows, planning batches first."""
        if not new:
            self._measurement.add_weights()
            return
        self._progress("Comparing the models", None)
        seed, first = next(iter(new.items()))
        allowed = share * self._budget.batches(lambda: self._measurement.macs_of_a_pass(first.load(), seed))
        count = int(min(len(new), allowed - len(self._detailed)))
        chosen = sorted(new, key=lambda seed: seed not in self._batches.planning)[:count]
        # The formats of a large model get few batches, so its first one may well be all.
        scored = next((each for each in chosen if each in self._batches.planning), None)
        if scored is not None and self._has_candidates and self._budget.may_skip:
            self._scores = early_scores(self.captured.models, self._measuring)
        for index, seed in enumerate(each for each in new if each in chosen):
            self._progress("Comparing the models", index / count)
            selected, started_at = new[seed], time.monotonic()
            batches = self._calibration_batches if self._batches.is_calibrated(selected) else planned
            # A batch gets no more probes for being one of few.
            self._measurement.expect(max(batches, self._measuring.batches) if allowed < math.inf else batches)
            batch, show = selected.load(), partial(self._show_early_figures, selected)
            is_awaited = self.on_early_figures is not None and not self._detailed
            is_slow = is_awaited and self._measurement.macs_of_a_pass(batch, seed) >= _WORTH_A_PREVIEW_MACS
            scores = self._scores if seed == scored else None
            self._outputs.keep(
                selected, self._measurement.add(batch, seed, show if is_slow else None, scores)
            )
            self._detailed.append(selected)
            if is_awaited and (time.monotonic() - started_at) * (count - index - 1) > _WORTH_EARLY_FIGURES_S:
                show()
        for seed, selected in new.items() if self.captured.fake_quantized else ():
            self._qat.add(selected.load(), seed)
        self._batches.count_as_inputs(self._batches.taken.values())

    def _show_early_figures(self, first: StoredBatch) -> None:
        assert self.on_early_figures
        self._batches.count_as_inputs([first])
        self._update()
        self.on_early_figures()

    def _merge_ranks(self) -> None:
        self._measurement.merge_ranks(self.ranks)
        self._qat.merge_ranks(self.ranks)
        self._batches.merge_ranks(self.ranks)

    def _update(self) -> None:
        calibration = self._described.calibration
        if calibration:
            calibration = dataclasses.replace(calibration, noise=self._batches.is_calibration_noise())
        notes = [*self._described.notes, *self._measurement.notes(), *self._qat.notes()]
        if left_out := [each for each in MEASURES if each not in self._measuring.measures]:
            notes.append(f"The `measures` setting leaves out: {', '.join(left_out)}.")
        whole, layers = self._of_all_batches, self._measurement.layers(self._batches.planning)
        output = whole.output()
        measured, batches = len(self._measurement.samples()), self._batches.inputs.batches
        if self._is_bounded and measured and not self._is_trial:
            notes.append(_FEWER_BATCHES.format(measured, batches))
            layers = tuple(_on_all_batches(each, batches / measured) for each in layers)
            # The layers name the slices that they wipe.
            output = dataclasses.replace(output, wiped=self._measurement.output().wiped)
        if self._finished and not self._batches.inputs.batches:
            notes.append(_NO_INPUTS)
        self.result = dataclasses.replace(
            self._described,
            output=self._qat.attach(output),
            layers=layers,
            samples=self._batches.marked(whole.samples()),
            calibration=calibration,
            inputs=self._batches.inputs,
            notes=tuple(notes),
            fingerprint=whole.fingerprint() if self._finished else None,
        )

    def add_metric(self, models: Callable[[], Iterable[Any]]) -> None:
        """`models` gives the float and the quantized one."""
        if not self._measuring.metric:
            return
        self._progress("Evaluating the metric", None)
        with running_setting("metric"):
            metric = load_function(self._measuring.metric)
            before, after = (float(metric(model)) for model in models())
        output = dataclasses.replace(self.result.output, float_metric=before, quantized_metric=after)
        self.result = dataclasses.replace(self.result, output=output)

    def add_candidates(self) -> None:
        is_faulty = any(self.ranks.gather(bool(self.result.calibration and self.result.calibration.fault)))
        if is_faulty or self.result.history.is_loaded:
            return
        if not self._batches.inputs.batches or not self._measurement.takes("local"):
            return
        measured = self._measurement, self._batches.taken, self._batches.planning
        candidates = CandidateAnalysis(
            self.captured, self._measuring, *measured, self.ranks, self._progress, self._scores
        )
        self.result = candidates.added_to(self.result)


def _on_all_batches(layer: Layer, factor: float) -> Layer:
    return dataclasses.replace(layer, macs=round(layer.macs * factor), alone_is_exact=False)


def _without_scales(layer: Layer) -> Layer:
    def bare(qparams: Any) -> Any:
        return qparams and dataclasses.replace(qparams, scale=None, scale_min=None, zero_point=None)

    return dataclasses.replace(
        layer,
        weight_qparams=bare(layer.weight_qparams),
        input_qparams=tuple(map(bare, layer.input_qparams)),
        output_qparams=bare(layer.output_qparams),
    )
