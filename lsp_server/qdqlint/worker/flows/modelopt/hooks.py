"""Wraps ModelOpt's functions, and describes it to the in-place adapter.

It gives each module another class, and quantizers as children. Only some algorithms write into the weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, cast

from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from qdqlint.report import Conversion
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.flows.in_place import calibration
from qdqlint.worker.flows.in_place.entry_points import noting_load, reporting_first, wrap_entry_point
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import PlacedOverride, QuantizeCall
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.snapshots import FloatState, ModelSnapshot, float_state
from qdqlint.worker.flows.modelopt import quantizers
from qdqlint.worker.flows.modelopt.candidates import candidates_for, spelling_of
from qdqlint.worker.flows.modelopt.entries import Entry, entries_of, resolved
from qdqlint.worker.flows.wrapping import wrap_optional

_QUANTIZING = ("quantize", "auto_quantize")
_STORING = ("fold_weight", "compress", "export_hf_checkpoint")
"""These round or pack the stored weights, and so make no new conversion."""
_BY_WEIGHTS_ALONE = (None, "max", "mse")
_UNKNOWN = "ModelOpt has no quantized version of {}; `mtq.register` adds one"
_NO_RANGE = "No calibration data reached {} layers, such as {}, so they take a range from each input."


def wrap_quantize(library: ModuleType) -> None:
    for name in (*_QUANTIZING, "calibrate", "disable_quantizer", "enable_quantizer", "fold_weight"):
        wrap_entry_point(library, name, ModelOpt(name))


def wrap_setters(library: ModuleType) -> None:
    wrap_entry_point(library, "set_quantizer_by_cfg", ModelOpt("set_quantizer_by_cfg"))
    wrap_optional(library, "restore_quantized_model", partial(noting_load, ModelOpt.flow))


def wrap_compress(library: ModuleType) -> None:
    wrap_entry_point(library, "compress", ModelOpt("compress"))


def wrap_export(library: ModuleType) -> None:
    wrap_entry_point(library, "export_hf_checkpoint", ModelOpt("export_hf_checkpoint"))
    capture.wrap_in_run(library, "export_hf_checkpoint", reporting_first)  # Its result cannot be run.


class ModelOpt(InPlaceLibrary):
    """There is one for each of the library's functions."""

    flow = "modelopt"
    narrow_range = True
    candidates = staticmethod(candidates_for)
    spelling = staticmethod(spelling_of)
    quantization = staticmethod(quantizers.quantization_of)

    def __init__(self, function: str = "quantize") -> None:
        self.function, self.calibrates = function, function in (*_QUANTIZING, "calibrate")

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        return self.function in _STORING or self._fits_weights(arguments)

    def _fits_weights(self, arguments: Mapping[str, Any]) -> bool:
        """`auto_quantize` takes an algorithm from each of its formats, and may use any."""
        algorithm = (arguments.get("config") or arguments).get("algorithm")
        steps = algorithm if isinstance(algorithm, list) else [algorithm]
        methods = (each.get("method") if isinstance(each, Mapping) else each for each in steps)
        return self.function == "auto_quantize" or any(each not in _BY_WEIGHTS_ALONE for each in methods)

    def recognizes(self, module: nn.Module) -> bool:
        return any(quantizers.quantizers_of(module))

    def is_leaf(self, reference: nn.Module) -> bool:
        return quantizers.is_quantizer(reference) or super().is_leaf(reference)

    def op(self, reference: nn.Module) -> str:
        return "quantizer" if quantizers.is_quantizer(reference) else super().op(reference)

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        """False also for a model that got its quantizers elsewhere, whose float weights we do not have."""
        super().complete(call, arguments, snapshot)
        model = snapshot.modules[""].module
        if self.function in _STORING or not any(float_state(each).cls for each in model.modules()):
            return False
        quant_cfg = (arguments.get("config") or arguments).get("quant_cfg", [])
        if isinstance(pattern := arguments.get("wildcard_or_filter_func"), str):
            quant_cfg = [{"quantizer_name": pattern, "enable": self.function == "enable_quantizer"}]
        call.dialect = "" if "config" not in arguments else "dict" if isinstance(quant_cfg, dict) else "list"
        call.overrides = entries_of(quant_cfg, model, call.location)
        call.changed = {name for name, _ in model.named_modules()}
        call.is_adjustment, call.fits_weights = (
            self.function not in _QUANTIZING,
            self._fits_weights(arguments),
        )
        for module in model.modules():
            _expose_inner_quantizers(module)
        return True

    def why_unselected(
        self, pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
    ) -> str | None:
        is_reached = any(each.relative(pair.layer.module) is not None for each in overrides)
        is_known = self.recognizes(pair.counterpart) or isinstance(pair.reference, nn.EmbeddingBag)
        return _UNKNOWN.format(type(pair.reference).__name__) if is_reached and not is_known else None

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        # The quantizers of a KV cache do not follow a new default for the layers' inputs.
        layers = tuple(replace(x, override=None) if x.op == "quantizer" else x for x in conversion.layers)
        overrides = resolved(conversion.overrides, [cast(list[Entry], x.overrides) for x in calls], layers)
        static = calibration.calibrated_inputs(layers)
        unreached = [name for name, each in static.items() if not each.observer]
        is_fed = len(unreached) < len(static) if static else any(call.input_channels for call in calls)
        return replace(
            conversion,
            layers=layers,
            overrides=tuple(overrides),
            config=conversion.config if conversion.config and conversion.config.dialect else None,
            calibration=calibration.described(layers, batches, any(x.fits_weights for x in calls), is_fed),
            notes=(
                *conversion.notes,
                *(_NO_RANGE.format(len(unreached), x) for x in unreached[:1] if is_fed),
            ),
        )


def _expose_inner_quantizers(module: nn.Module) -> None:
    """Makes layers of those in an attention. The float model keeps them, and has them disabled."""
    own = dict(quantizers.quantizers_of(module))
    if own.keys() - quantizers.ROLES and not matrices(module) and any(map(quantizers.rounds, own.values())):
        capture.state().forget(module, FloatState)
        for each in own.values():
            disabled = TensorQuantizer(QuantizerAttributeConfig(enable=False))
            capture.state().remember(each, FloatState(module=disabled))
