"""Wraps ModelOpt's functions, and describes it to the in-place adapter.

It gives each module another class, and quantizers as children. Only some algorithms write into the weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, cast

from torch import nn

from qdqlint.report import ConfigSource, Conversion, Location
from qdqlint.worker import capture
from qdqlint.worker.capture import calls as model_calls
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.loaded_models import note_loaded
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.in_place.calibration import keeping_calls
from qdqlint.worker.flows.in_place.entry_points import wrap_entry_point
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import PlacedOverride, QuantizeCall
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.snapshots import FloatState, ModelSnapshot, float_state
from qdqlint.worker.flows.modelopt import calibration, quantizers
from qdqlint.worker.flows.modelopt.candidates import candidates_for, spelling_of
from qdqlint.worker.flows.modelopt.entries import Entry, entries_of, resolved
from qdqlint.worker.flows.wrapping import call_paused, wrap_optional

_UNKNOWN = "ModelOpt has no quantized version of {}; `mtq.register` adds one"
_NO_RANGE = (
    "No calibration data reached {} quantized layers, such as {}, so they take a range from each input."
)


def wrap_quantize(library: ModuleType) -> None:
    _wrap(library, ModelOpt, "quantize", "auto_quantize", "calibrate")
    _wrap(library, _Switching, "disable_quantizer", "enable_quantizer")
    _wrap(library, _Storing, "fold_weight")


def wrap_setters(library: ModuleType) -> None:
    _wrap(library, _Switching, "set_quantizer_by_cfg")
    wrap_optional(library, "restore_quantized_model", _restoring)


def wrap_compress(library: ModuleType) -> None:
    _wrap(library, _Storing, "compress")


def wrap_export(library: ModuleType) -> None:
    _wrap(library, _Exporting, "export_hf_checkpoint")


def _wrap(library: ModuleType, kind: type[ModelOpt], *functions: str) -> None:
    for name in functions:
        wrap_entry_point(library, name, kind(name))


def _restoring(run: capture.Listener, real: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    note_loaded(ModelOpt.flow, model, user_location())
    return call_paused(real, model, *args, **kwargs)


@dataclass(frozen=True)
class _Calibrated:
    """The run's fact about a call that calibrates."""

    algorithm: Any
    dialect: str | None
    """None if it takes no config."""
    is_fed: bool


@dataclass(frozen=True)
class _SeenInputs:
    """The run's fact about a model, from the start of such a call to its end."""

    by_module: Mapping[nn.Module, calibration.InputChannels] = field(default_factory=dict)


class ModelOpt(InPlaceLibrary):
    """For `quantize`, `auto_quantize` and `calibrate`."""

    flow = "modelopt"
    narrow_range = True
    candidates = staticmethod(candidates_for)
    spelling = staticmethod(spelling_of)
    quantization = staticmethod(quantizers.quantization_of)

    def __init__(self, function: str = "quantize") -> None:
        self.function = function

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        return calibration.needs_inputs(_algorithm_in(arguments))

    def recognizes(self, module: nn.Module) -> bool:
        return any(quantizers.quantizers_of(module))

    def is_leaf(self, reference: nn.Module) -> bool:
        return quantizers.is_quantizer(reference) or super().is_leaf(reference)

    def op(self, reference: nn.Module) -> str:
        return "quantizer" if quantizers.is_quantizer(reference) else super().op(reference)

    def overrides(self, model: nn.Module, arguments: Any, location: Location | None) -> list[Entry]:
        """They select quantizers, so `complete` reads them."""
        return []

    @contextlib.contextmanager
    def watching(self, run: capture.Listener, model: nn.Module, arguments: Any) -> Iterator[None]:
        with keeping_calls(run, model), calibration.watching_inputs(run, model) as seen:
            yield
        capture.state().remember(model, _SeenInputs(seen))

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        model, config, state = arguments["model"], arguments.get("config"), capture.state()
        algorithm = _algorithm_in(arguments)
        seen = (state.fact(model, _SeenInputs) or _SeenInputs()).by_module
        state.forget(model, _SeenInputs)
        quant_cfg = config.get("quant_cfg", []) if config else []
        dialect = "dict" if isinstance(quant_cfg, Mapping) else "list"
        state.remember(call, _Calibrated(algorithm, dialect if config else None, bool(seen)))
        for module, channels in () if calibration.needs_inputs(algorithm) else seen.items():
            calibration.keep_inputs(module, channels)
        return _note_changes(call, model, snapshot, quant_cfg)

    def why_unselected(
        self, pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
    ) -> str | None:
        is_reached = any(each.relative(pair.layer.module) is not None for each in overrides)
        is_known = self.recognizes(pair.counterpart) or isinstance(pair.reference, nn.EmbeddingBag)
        return _UNKNOWN.format(type(pair.reference).__name__) if is_reached and not is_known else None

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        # The quantizers of a KV cache do not follow a new default for the layers' inputs.
        layers = tuple(replace(x, override=None) if x.op == "quantizer" else x for x in conversion.layers)
        entries = [cast(list[Entry], call.overrides) for call in calls]
        overrides = resolved(conversion.overrides, entries, layers)
        conversion = replace(conversion, layers=layers, overrides=tuple(overrides), config=None)
        steps = {call: fact for call in calls if (fact := capture.state().fact(call, _Calibrated))}
        for call, step in steps.items():
            conversion = replace(conversion, location=call.location)
            if step.dialect:
                conversion = replace(conversion, config=ConfigSource(step.dialect, used=call.location))
        by_inputs = any(calibration.needs_inputs(step.algorithm) for step in steps.values())
        is_fed = bool(batches.count) or any(step.is_fed for step in steps.values())
        found = calibration.described(layers, batches, by_inputs, is_fed)
        notes = conversion.notes
        if (unreached := calibration.without_range(layers)) and not (found and found.fault):
            notes += (_NO_RANGE.format(len(unreached), unreached[0]),)
        return replace(conversion, calibration=found, notes=notes)


class _Switching(ModelOpt):
    """For the functions that change quantizers afterwards."""

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        return False

    def watching(self, run: capture.Listener, model: nn.Module, arguments: Any) -> Any:
        return contextlib.nullcontext()

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        model, pattern = snapshot.modules[""].module, arguments.get("wildcard_or_filter_func")
        entry = {"quantizer_name": pattern, "enable": self.function == "enable_quantizer"}
        entries = [entry] if isinstance(pattern, str) else []
        return _note_changes(call, model, snapshot, arguments.get("quant_cfg", entries))


class _Storing(ModelOpt):
    """For the functions that round or pack the stored weights, and so make no new conversion."""

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        return True

    def watching(self, run: capture.Listener, model: nn.Module, arguments: Any) -> Any:
        return contextlib.nullcontext()

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        snapshot.keep_changes()
        return False


class _Exporting(_Storing):
    """An exported model cannot be run, so it is compared as it was before."""

    def watching(self, run: capture.Listener, model: nn.Module, arguments: Any) -> Any:
        model_calls.do_pending_work(model)
        return contextlib.nullcontext()


def _algorithm_in(arguments: Mapping[str, Any]) -> Any:
    """`auto_quantize` takes one from each of its formats, and may use any."""
    return (arguments.get("config") or arguments).get("algorithm", None if "config" in arguments else "auto")


def _note_changes(call: QuantizeCall, model: nn.Module, snapshot: ModelSnapshot, quant_cfg: Any) -> bool:
    """False for a model that got its quantizers elsewhere, whose float weights we do not have."""
    snapshot.follow_swaps()
    snapshot.keep_changes()
    call.overrides = entries_of(quant_cfg, model, call.config_location)
    call.changed = {name for name, _ in model.named_modules()}
    for module in model.modules():
        _expose_inner_quantizers(module)
    return any(float_state(module).cls for module in model.modules())


def _expose_inner_quantizers(module: nn.Module) -> None:
    """Makes layers of those in an attention. The float model keeps them, and has them disabled."""
    from modelopt.torch.quantization import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    own = dict(quantizers.quantizers_of(module))
    if (
        own.keys() <= set(quantizers.ROLES)
        or matrices(module)
        or not any(map(quantizers.rounds, own.values()))
    ):
        return
    capture.state().forget(module, FloatState)
    for each in own.values():
        disabled = TensorQuantizer(QuantizerAttributeConfig(enable=False))
        capture.state().remember(each, FloatState(module=disabled))
