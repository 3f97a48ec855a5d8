"""Turns a prepared model and what `convert` made of it into a conversion."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.ao.quantization import FakeQuantizeBase

from qdqlint.report import ConfigSource
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calibration import calibration_of
from qdqlint.worker.capture.constructions import Origin
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.flows.eager import kernels
from qdqlint.worker.flows.eager.candidates import build_shadows
from qdqlint.worker.flows.eager.copies import float_copy, quantized_copy
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder
from qdqlint.worker.flows.eager.overrides import EagerOverrides
from qdqlint.worker.flows.eager.pairing import EagerPair, pair_kernels
from qdqlint.worker.flows.frozen import call_model, frozen_copy
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.observers import describe_calibration, describe_observer, is_observer, state_of


@dataclass(frozen=True)
class EagerPreparation:
    """What is known of a model only before `prepare`. It is the run's fact about the prepared one."""

    overrides: EagerOverrides
    origins: Mapping[str, Origin]
    fusions: Mapping[str, tuple[str, ...]]
    config: ConfigSource | None = None


class PendingConversion:
    """Keeps, by value, what `convert` or `quantize_dynamic` is about to destroy."""

    def __init__(self, model: nn.Module, preparation: EagerPreparation, is_dynamic: bool = False) -> None:
        self._preparation = preparation
        self._reference = float_copy(model)
        self._batches = BatchStore() if is_dynamic else calibration_of(model)
        modules = {} if is_dynamic else dict(model.named_modules())
        held = ((name, getattr(each, "activation_post_process", None)) for name, each in modules.items())
        self._observers = {name: observer for name, observer in held if is_observer(observer)}
        # `prepare` puts fake quantization with a fixed range after a sigmoid, with or without QAT.
        fakes = (each for each in modules.values() if isinstance(each, FakeQuantizeBase))
        is_qat = any("FixedQParams" not in type(each).__name__ for each in fakes)
        self._trained = partial(call_model, frozen_copy(model)) if is_qat else None

    def complete(self, converted: nn.Module) -> CapturedConversion:
        preparation, quantized, batches = self._preparation, quantized_copy(converted), self._batches
        recorder, counterparts = (
            CallRecorder(quantized),
            dict(quantized.named_modules(remove_duplicate=False)),
        )
        if len(batches):
            recorder.add(batches[0])
        pairs = pair_kernels(
            self._reference, counterparts, recorder, preparation.origins, preparation.fusions
        )
        observers = {
            pair.layer.fqn: self._observers[pair.layer.module]
            for pair in pairs
            if pair.layer.module in self._observers and _is_observed(pair, recorder)
        }
        if not recorder.by_module:
            # We saw no input, so an observer without data beside others with some may be one that never runs.
            with_data = {name: each for name, each in observers.items() if state_of(each) != "no data"}
            observers = with_data or observers
        overrides, pairs = preparation.overrides.resolve([_with_observer(each, observers) for each in pairs])

        modules, by_layer = preparation.overrides.modules, {name: [each] for name, each in observers.items()}
        shadows = partial(build_shadows, pairs, modules, self._trained is not None)
        captured = EagerPair(self._reference, quantized, pairs, recorder, shadows).captured(
            "eager",
            converted,
            preparation.origins,
            modules=modules,
            overrides=overrides,
            config=preparation.config,
            calibration=describe_calibration(by_layer, batches, bool(observers)),
        )
        return dataclasses.replace(captured, calibration=batches, fake_quantized=self._trained)


def _is_observed(pair: LayerPair, recorder: CallRecorder) -> bool:
    """Whether the layer runs, and takes its scale from its observer."""
    runs = pair.counterpart in recorder.by_module or not recorder.by_module
    return runs and kernels.has_static_output(pair.counterpart) and "scalar" not in pair.layer.op


def _with_observer(pair: LayerPair, observers: Mapping[str, Any]) -> LayerPair:
    output = pair.layer.output_qparams
    if output is None or pair.layer.fqn not in observers:
        return pair
    scales: Any = {"scale": output.scale, "scale_min": output.scale_min, "zero_point": output.zero_point}
    described = describe_observer(observers[pair.layer.fqn])
    return pair.with_layer(output_qparams=dataclasses.replace(described, **scales))
