"""Makes a conversion of a model that a library has changed in place."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from qdqlint.report import ConfigSource, Override
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.failures import UserCodeError
from qdqlint.worker.capture.repairs import Repairable, biases_of, repairs_in
from qdqlint.worker.compare.model_pair import PassHook
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place import language_models
from qdqlint.worker.flows.in_place.bare_weights import WeightUses
from qdqlint.worker.flows.in_place.candidates import build_shadows
from qdqlint.worker.flows.in_place.filters import with_filtered_out
from qdqlint.worker.flows.in_place.heap import reuse_temporaries
from qdqlint.worker.flows.in_place.layers import pair_layers
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import PlacedOverride, QuantizeCall, choice_for
from qdqlint.worker.flows.in_place.pair import LayerPair, ModuleTreePair, calling_line, evaluating
from qdqlint.worker.flows.in_place.snapshots import float_and_quantized, float_state, track_copy
from qdqlint.worker.flows.in_place.state import ModelState
from qdqlint.worker.flows.in_place.weight_parameters import register_weights
from qdqlint.worker.flows.model_copies import call_model
from qdqlint.worker.flows.overrides import ConfigChoice, Match, resolve, winner

_NO_ROOM = "Float weights stay in memory, since no temporary folder takes them ({}). TMPDIR can name another."
_NO_LAYER_RAN = (
    "The model cannot be measured, since a call of its copy runs none of its layers. "
    "Is its `forward` a generator, or replaced by a closure?"
)


def conversion_of(
    library: InPlaceLibrary, root: nn.Module, calls: Sequence[tuple[str, QuantizeCall]], batches: BatchStore
) -> CapturedConversion:
    """`calls` are in the script's order, each with the name of the module that it was given."""
    reuse_temporaries()
    (reference, tracked), origins = float_and_quantized(root), origins_of(root)
    register_weights(reference)
    quantized, trained = library.runnable(tracked), library.fake_quantized(root)
    for made_by_library in (quantized, trained):
        if made_by_library is not None and made_by_library is not tracked:
            track_copy(root, made_by_library)
    placed = [
        PlacedOverride(entry, call, prefix, index)
        for index, (prefix, call) in enumerate(calls)
        for entry in call.overrides
    ]
    pairs = pair_layers(library, reference, dict(quantized.named_modules()), origins)
    overrides, pairs = _resolved(library, reference, _with_input_channels(pairs, calls), placed)

    made = [call for _, call in calls]
    last = next((call for call in reversed(made) if not call.is_adjustment), made[-1])
    models = _InPlacePair(reference, quantized, pairs)
    models.shadows = partial(build_shadows, pairs, library.candidates, library.spelling, library.narrow_range)
    config = ConfigSource(last.dialect, last.config_location, last.config_location, last.location)
    no_room = [_NO_ROOM.format(reason) for each in root.modules() if (reason := float_state(each).no_room)]
    notes = (*(note for call in made for note in call.notes), *no_room[:1])
    known = {"location": last.location, "overrides": overrides, "config": config, "notes": notes}
    captured = models.captured(library.flow, root, origins, **known)
    keys = library.repairs(made) if last.variables else ()
    repairable = Repairable(keys, biases_of(reference), variables=last.variables)
    description = library.amend(captured.description, made, batches)
    return dataclasses.replace(
        captured,
        repairable=repairable if keys else None,
        repaired=repairs_in(root),
        description=dataclasses.replace(description, repairs=library.own_repairs(description, made, pairs)),
        calibration=batches,
        as_saved=partial(library.as_saved, quantized),
        compared_output=partial(language_models.compared_output, signature=models.signature),
        fake_quantized=None if trained is None else partial(models.run_other, trained),
    )


def _with_input_channels(
    pairs: list[LayerPair], calls: Sequence[tuple[str, QuantizeCall]]
) -> list[LayerPair]:
    if any(call.fits_weights for _, call in calls):
        return pairs
    found = {
        f"{prefix}.{name}".strip("."): x for prefix, call in calls for name, x in call.input_channels.items()
    }
    return [dataclasses.replace(each, input_channels=found.get(each.layer.module)) for each in pairs]


def _resolved(
    library: InPlaceLibrary, root: nn.Module, pairs: Sequence[LayerPair], placed: Sequence[PlacedOverride]
) -> tuple[tuple[Override, ...], list[LayerPair]]:
    """What each override did, and the layers with their override and the reason why they are in float."""
    choices = [choice_for(pair, placed) for pair in pairs]
    idle = set(range(len(placed))) - {match.override for choice in choices for match in choice.matches}
    for position, (pair, choice) in enumerate(zip(pairs, choices, strict=True)):
        # An override that selects no layer was probably meant for those inside the module that it selects.
        meant = [i for i in idle if choice.quantized and placed[i].selects_a_parent(pair.layer.module, root)]
        matches = [*choice.matches, *(Match(index, is_eligible=False) for index in meant)]
        choices[position] = choice._replace(matches=matches)

    def why_ignored(index: int, override: Override) -> str | None:
        if override.respelled:
            return override.failure
        if index in idle:
            return library.why_container if override.covered else None
        is_spared = any(map(placed[index].spares, override.covered))
        return library.why_spared if is_spared and override.beaten_by is None else None

    def explained(pair: LayerPair, choice: ConfigChoice) -> LayerPair:
        index = winner(choice.matches)
        if index is not None and (why := placed[index].why_unasked(pair.layer.module)):
            return pair.with_layer(override=index, quantized_unasked=why)
        if pair.layer.quantized:
            return pair.with_layer(override=index)
        if index is None:
            why = library.why_unselected(pair, pairs, placed)
            return pair.with_layer(left_in_float=why, override=_nearest(pair, placed) if why else None)
        is_meant = placed[index].entry.excludes or placed[index].spares(pair.layer.module)
        reason = None if is_meant else placed[index].entry.why_skipped(pair.reference)
        return pair.with_layer(override=index, left_in_float=reason)

    overrides = resolve([each.described() for each in placed], choices, why_ignored, exclusions_agree=True)
    overrides = tuple(each.entry.amended(found) for each, found in zip(placed, overrides, strict=True))
    return overrides, with_filtered_out(list(map(explained, pairs, choices)), placed)


def _nearest(pair: LayerPair, placed: Sequence[PlacedOverride]) -> int | None:
    """The override beside which a fix would give a config to a layer that none selects."""
    reaching = (i for i, each in enumerate(placed) if each.relative(pair.layer.module) is not None)
    configs = [index for index in reaching if not placed[index].entry.excludes]
    return max(configs, key=lambda index: (placed[index].entry.scope == "global", index), default=None)


class _InPlacePair(ModuleTreePair):
    """Finds each layer's calling lines as it runs, and compares a language model by its logits."""

    def __init__(self, reference: nn.Module, quantized: nn.Module, pairs: list[LayerPair]) -> None:
        super().__init__(reference, quantized, pairs)
        self._have_run: set[int] = set()

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        with contextlib.ExitStack() as hooks:
            for index in set(range(len(self.pairs))) - self._have_run:
                module = self.pairs[index].reference
                hooks.enter_context(nn.Module.register_forward_pre_hook(module, partial(self._locate, index)))
            unsure = [(i, x.reference) for i, x in enumerate(self.pairs) if x.layer.left_in_float]
            uses = hooks.enter_context(WeightUses(unsure)) if unsure and not self._have_run else None
            output = super().run_float(batch, hook)
        for index in uses.never_multiplied if uses else ():
            self.layers[index] = dataclasses.replace(self.layers[index], left_in_float=None, override=None)
        if self.layers and not self._have_run:
            raise UserCodeError(_NO_LAYER_RAN)
        return language_models.compared_output(output, batch, self.signature)

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        output = super().run_quantized(batch, record)
        return language_models.compared_output(output, batch, self.signature)

    def run_other(self, model: nn.Module, batch: Batch) -> Any:
        with evaluating(model), ModelState(model).restored(model.modules()):
            output = call_model(model, batch)
        return language_models.compared_output(output, batch, self.signature)

    def _locate(self, index: int, *_: Any) -> None:
        self._have_run.add(index)
        layer, call = self.layers[index], calling_line(_InPlacePair.run_float)
        if call and call not in layer.calls:
            self.layers[index] = dataclasses.replace(layer, calls=(*layer.calls, call))
