"""Gives each conversion its history, and a headline from the user's own model to the one that it called."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qdqlint.report import Conversion, Layer
from qdqlint.report.history import Change, History
from qdqlint.worker.analysis.analysis import Analysis
from qdqlint.worker.analysis.batch_selection import LazyBatches
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.compare.model_pair import ModelPair, PassHook, Shadows, Weight
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Signature
from qdqlint.worker.flows.in_place.language_models import compared_output
from qdqlint.worker.history.after_conversion import StepsAfterConversion
from qdqlint.worker.history.before_conversion import StepsBeforeConversion
from qdqlint.worker.history.carried_state import CarriedState, CarryingStage
from qdqlint.worker.history.chains import Chain, first_float_model
from qdqlint.worker.history.comparer import OutputComparer
from qdqlint.worker.history.model_record import ModelRecord, follow, summary_of
from qdqlint.worker.history.stages import ModelStage, PairStage, VersionStage

_UNCHECKED = "The model's steps are not checked, so the output is that of the conversion alone: {}."
_NO_FLOAT_MODEL = (
    "The model's weights come from a quantized checkpoint that this run did not save, "
    "so there is no float model to compare it with."
)
_RELOADED = (
    "The model's weights come from {}, whose float model it is compared with. The layers are measured there."
)
_OTHER_INSTANCE = (
    "`{}` has other weights than the model that was quantized, so a comparison with it measures those, "
    "and not quantization. The figures here are against the model's own float weights."
)
_ALREADY_QUANTIZED = (
    "The model was quantized before, and then trained, changed or loaded. "
    "It is compared with what that left, so the figures lack the loss of the earlier step."
)
_STATE_UNCHECKED = "The model keeps state, which is not checked over calls in a row: those failed with {}."
_LEARNED = "The script trains the converted model, or loads weights. The figures are from before that."
_UNREPEATABLE = (
    "The converted model gives other outputs for the same input and seed, "
    "so its figures vary, and the steps after its conversion cannot be checked."
)


@dataclass(frozen=True)
class _CheckedHistory:
    """What one rank has found. `reference` and `final` are None where the model pair's stand for them."""

    history: History = field(default_factory=History)
    notes: tuple[str, ...] = ()
    reference: ModelStage | None = None
    final: ModelStage | None = None
    is_chained: bool = False
    """Whether `reference` is from before an earlier conversion."""


class Histories:
    """The records of a run's conversions. They are checked at its end, when no later step can follow."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        """`analyses` is the run's own list, which goes on growing."""
        self._analyses = analyses
        self._records: dict[Analysis, ModelRecord | str | None] = {}
        self._chains: dict[Analysis, Chain] = {}
        self._compared_with_first: set[Analysis] = set()
        """Those whose output is compared with the float model from before an earlier conversion."""

    def follow(self, analysis: Analysis) -> ModelRecord | None:
        self._records = {each: record for each, record in self._records.items() if each in self._analyses}
        self._records[analysis] = record = follow(analysis.captured)
        return record if isinstance(record, ModelRecord) else None

    def share_inputs(self) -> None:
        """What the script gave a model also serves the one that it was loaded from, or made of."""
        for analysis in self._analyses:
            if (source := self._source_of(analysis)) and source is not analysis:
                for batch in analysis.called:
                    if source.wants_inputs():
                        source.offer(batch.load())
        for analysis, record in reversed(self._records.items()):
            is_own = analysis in self._analyses and self._source_of(analysis) is analysis
            if is_own and isinstance(record, ModelRecord) and record.continues:
                self._chains[analysis] = chain = Chain(analysis, record.continues, self._analyses)
                chain.share_inputs()

    def results(self) -> list[Conversion]:
        """Those of all analyses. The longest chain that has one of them tells most about it."""
        results = {each: each.result for each in self._analyses}
        for chain in reversed(self._chains.values()):
            if chain.last in self._compared_with_first:
                results.update(chain.results())
        return list(results.values())

    def _source_of(self, analysis: Analysis) -> Analysis | None:
        record = self._records.get(analysis)
        if not isinstance(record, ModelRecord):
            return analysis
        captured = record.source and record.source.captured
        return (
            analysis
            if record.source is record
            else next((x for x in self._analyses if x.captured is captured), None)
        )

    def conclude(self, analysis: Analysis) -> None:
        """After every analysis has finished, and on all of this one's ranks together."""
        source, ranks = self._source_of(analysis), analysis.ranks
        if any(ranks.gather(source is not analysis)):
            has_own_inputs = analysis.result.inputs.origin in ("script", "setting")
            analysis.forget_figures(inputs_of=analysis if has_own_inputs or not source else source)
        if any(ranks.gather(source is None)) or source is None:
            analysis.conclude(History(is_loaded=True), (_NO_FLOAT_MODEL,))
            return
        checked = self._checked(analysis, source)
        own_notes = (*checked.notes, *self._other_instance_notes(analysis))
        found = ranks.gather((checked.history, own_notes, bool(checked.reference or checked.final)))
        history = next((each for each, _, _ in found if each.change), found[0][0])
        notes = tuple(dict.fromkeys(note for _, each, _ in found for note in each))
        if source is not analysis:
            history = dataclasses.replace(history, is_loaded=True)
            notes = (_RELOADED.format(source.result.name), *notes)
        analysis.conclude(history, notes)

        models = source.captured.models
        if source is analysis and not any(differs for _, _, differs in found):
            analysis.compare_on_calls()
        elif source is analysis or not (_LEARNED in notes or history.steps == ()):
            record = self._records[source]
            is_in_place = isinstance(record, ModelRecord) and record.is_in_place
            stages = checked.reference or PairStage(models, False), checked.final or PairStage(models, True)
            analysis.compare_outputs(end_to_end := _EndToEnd(*stages, models, is_in_place))
            is_transformed = analysis.captured.repaired or (
                is_in_place and any(x.kind == "prepare" for x in history.steps)
            )
            is_unlike_pair = is_transformed or checked.is_chained
            if is_unlike_pair and checked.reference and not history.is_changed and ranks.size == 1:
                analysis.take_fingerprint_from(end_to_end)
            if checked.is_chained:
                self._compared_with_first.add(analysis)
            if history.is_changed or history.is_loaded or checked.is_chained:
                analysis.add_metric(lambda: map(_runnable, stages, source.captured.runnable()))

    def _other_instance_notes(self, analysis: Analysis) -> tuple[str, ...]:
        record = self._records.get(analysis)
        if not isinstance(record, ModelRecord) or record.load or not (other := record.other_instance):
            return ()
        origins = (each.origin for each in self._records.values() if isinstance(each, ModelRecord))
        return () if any(map(other.has_weights_of, origins)) else (_OTHER_INSTANCE.format(other.variable),)

    def _checked(self, analysis: Analysis, source: Analysis) -> _CheckedHistory:
        record, batches = self._records.get(analysis), analysis.output_batches
        if not isinstance(record, ModelRecord) or not batches:
            return _CheckedHistory(notes=(_UNCHECKED.format(record),) * isinstance(record, str))
        if obstacle := record.obstacle or (record.source and record.source.obstacle):
            return _CheckedHistory(notes=(_UNCHECKED.format(obstacle),))
        try:
            in_order = analysis.called or batches
            return _check_steps(
                record, source.captured.models, batches, in_order, source.result.output.sqnr_db
            )
        except Exception as error:  # The user's own `forward`, on inputs that were not meant for this stage.
            return _CheckedHistory(notes=(_UNCHECKED.format(f"a stage failed with {summary_of(error)}"),))


def _check_steps(
    record: ModelRecord,
    models: ModelPair,
    batches: Sequence[StoredBatch],
    in_order: Sequence[StoredBatch],
    rounding_db: float | None,
) -> _CheckedHistory:
    """`in_order` are batches as the script gave them, which matters to a model that keeps state."""
    assert record.source
    comparer = OutputComparer(LazyBatches(batches), models.signature, rounding_db)
    before = StepsBeforeConversion(record.source, models, comparer)
    converted = VersionStage(record.revisions[0].version, before.eval_mode)
    # A model that still runs its own `forward` cannot have lost its state.
    state = comparer.state(before.origin) if converted.version.is_graph else ()
    before.check()
    after = StepsAfterConversion(record, models, before, comparer)
    after.check()
    history = History(after.change is not None, tuple(after.steps), after.change)
    notes = (_LEARNED,) * after.has_learned + (_UNREPEATABLE,) * after.is_unrepeatable
    if state and not after.change:
        try:
            carried = CarriedState(before.origin, state, LazyBatches(in_order), models.signature)
            if lost := carried.lost(before.library_steps(converted), rounding_db):
                return _CheckedHistory(_with_change(history, lost.change), notes, lost.reference, lost.final)
        except Exception as error:  # As for any stage, but the other checks stand.
            notes += (_STATE_UNCHECKED.format(summary_of(error)),)
    # The pair of a flow that works in place shares what the script has changed before its first call.
    is_paired = before.reference is before.unrounded and not (
        isinstance(before.unrounded, VersionStage) and after.final
    )
    if continuation := record.source.continues:
        if first := first_float_model(continuation, before, comparer):
            return _CheckedHistory(history, notes, first, after.final, is_chained=True)
        notes += (_ALREADY_QUANTIZED,)
    return _CheckedHistory(history, notes, None if is_paired else before.reference, after.final)


def _with_change(history: History, change: Change) -> History:
    steps = list(history.steps)
    steps[change.step] = dataclasses.replace(steps[change.step], outcome="changed", sqnr_db=change.sqnr_db)
    return History(True, tuple(steps), change)


def _runnable(stage: ModelStage, paired: Any) -> Any:
    stage = stage.stage if isinstance(stage, CarryingStage) else stage
    return stage.module() if isinstance(stage, VersionStage) else paired


@dataclass(frozen=True)
class _EndToEnd:
    """A model pair without layers, of which only the outputs can be compared."""

    reference: ModelStage
    final: ModelStage
    paired: ModelPair
    is_in_place: bool
    layers: Sequence[Layer] = ()
    weights: Sequence[Weight] = ()

    @property
    def signature(self) -> Signature:
        return self.paired.signature

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        return self._run(self.reference, batch)

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        return self._run(self.final, batch)

    def shadows(self, custom: dict[str, Any]) -> Shadows:
        return Shadows()

    def _run(self, stage: ModelStage, batch: Batch) -> Any:
        output = stage.run(batch)
        is_raw = self.is_in_place and isinstance(stage, VersionStage)
        return compared_output(output, batch, self.signature) if is_raw else output
