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
from qdqlint.report.repairs import REPAIRS
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calibration import calibration_without_autocast
from qdqlint.worker.capture.constructions import Origin
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.replaced_tensors import unrepaired
from qdqlint.worker.flows.eager.candidates import build_shadows
from qdqlint.worker.flows.eager.copies import float_copy, quantized_copy
from qdqlint.worker.flows.eager.fusible import fusible_modules
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder
from qdqlint.worker.flows.eager.overrides import EagerOverrides
from qdqlint.worker.flows.eager.pairing import EagerPair
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.shared_copies import shared_copy
from qdqlint.worker.flows.model_copies import call_model, frozen_copy
from qdqlint.worker.flows.native import kernels
from qdqlint.worker.flows.observers import describe_calibration, describe_observer, is_observer, state_of
from qdqlint.worker.flows.wrapping import Describe, with_repairs


@dataclass(frozen=True)
class EagerPreparation:
    """What is known of a model only before `prepare`. It is the run's fact about the prepared one."""

    overrides: EagerOverrides
    origins: Mapping[str, Origin]
    fusions: Mapping[str, tuple[str, ...]]
    config: ConfigSource | None = None


def begin_conversion(model: nn.Module, preparation: EagerPreparation, is_dynamic: bool = False) -> Describe:
    """Keeps, by value, what `convert` or `quantize_dynamic` is about to destroy."""
    with unrepaired(model):
        reference = float_copy(model)
    batches = BatchStore() if is_dynamic else calibration_without_autocast(model)
    modules = {} if is_dynamic else dict(model.named_modules())
    held = {name: getattr(each, "activation_post_process", None) for name, each in modules.items()}
    # `prepare` puts fake quantization with a fixed range after a sigmoid, with or without QAT.
    fakes = (each for each in modules.values() if isinstance(each, FakeQuantizeBase))
    is_qat = any("FixedQParams" not in type(each).__name__ for each in fakes)
    trained = partial(call_model, frozen_copy(model)) if is_qat else None

    def describe(converted: nn.Module) -> CapturedConversion:
        recorder = CallRecorder(quantized_copy(converted), batches[0] if len(batches) else None)
        counterparts = dict(recorder.model.named_modules(remove_duplicate=False))
        models = EagerPair(reference, counterparts, recorder, preparation.origins, preparation.fusions)
        observers = _observers_in_use(models.pairs, held, recorder)
        overrides, pairs = preparation.overrides.resolve([_with_observer(x, observers) for x in models.pairs])
        fusible = fusible_modules(reference, batches[0]) if len(batches) else {}
        models.update([each.with_layer(fusible=fusible.get(each.layer.module, ())) for each in pairs])
        models.shadows = partial(build_shadows, models.pairs, preparation.overrides.modules, is_qat)
        by_layer = {name: [each] for name, each in observers.items()}
        calibration = describe_calibration(by_layer, batches, bool(observers))
        late_config = preparation.overrides.too_late(overrides)
        captured = models.captured(
            "eager",
            converted,
            preparation.origins,
            modules=preparation.overrides.modules,
            overrides=overrides,
            config=preparation.config,
            calibration=dataclasses.replace(calibration, late_config=late_config),
        )
        return dataclasses.replace(captured, calibration=batches, fake_quantized=trained)

    return (
        describe if is_dynamic else with_repairs(describe, model, REPAIRS, partial(_untraceable, reference))
    )


def _untraceable(reference: nn.Module) -> str | None:
    from qdqlint.repairs.graph_walk import graph_of

    try:
        graph_of(shared_copy(reference))
    except ValueError:
        return "torch.fx cannot trace the model"
    return None


def _observers_in_use(pairs: list[LayerPair], held: dict[str, Any], recorder: CallRecorder) -> dict[str, Any]:
    """Of those that the modules `held`, the observers that set the scale of a layer that runs, by layer."""
    scaled = (x for x in pairs if kernels.has_static_output(x.counterpart) and "scalar" not in x.layer.op)
    running = (x.layer for x in scaled if x.counterpart in recorder.by_module or not recorder.by_module)
    found = {layer.fqn: held[layer.module] for layer in running if is_observer(held.get(layer.module))}
    # If we saw no input, an observer without data beside others with some may be one that never runs.
    with_data = {name: each for name, each in found.items() if state_of(each) != "no data"}
    return found if recorder.by_module or not with_data else with_data


def _with_observer(pair: LayerPair, observers: Mapping[str, Any]) -> LayerPair:
    output = pair.layer.output_qparams
    if output is None or pair.layer.fqn not in observers:
        return pair
    scales: Any = {"scale": output.scale, "scale_min": output.scale_min, "zero_point": output.zero_point}
    described = describe_observer(observers[pair.layer.fqn])
    return pair.with_layer(output_qparams=dataclasses.replace(described, **scales))
