"""Wraps the entry points, and turns a prepare and its convert into a conversion."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torch.ao.quantization import FakeQuantizeBase

from qdqlint.report import ConfigSource, Conversion, Layer
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.calls import watch_calls
from qdqlint.worker.capture.constructions import Origin, origins_of, tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.failures import explain_errors
from qdqlint.worker.capture.patching import wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.eager import kernels, twins
from qdqlint.worker.flows.eager.candidates import build_shadows
from qdqlint.worker.flows.eager.mistakes import explain
from qdqlint.worker.flows.eager.overrides import Rules, record_assignments
from qdqlint.worker.flows.eager.pairing import SurveyedPair, fused_ops, pair_up
from qdqlint.worker.flows.eager.survey import Survey
from qdqlint.worker.flows.modules.pair import Pair
from qdqlint.worker.flows.observers import describe_observer, is_observer, judge_calibration, state_of

_HOME = "torch.ao.quantization.quantize"
_ALIASES = ("torch.ao.quantization", "torch.quantization", "torch.quantization.quantize")


@dataclass(frozen=True)
class _Preparation:
    rules: Rules
    origins: Mapping[str, Origin]
    fusions: Mapping[str, tuple[str, ...]]
    config: ConfigSource | None = None
    calibration: BatchStore = field(default_factory=BatchStore)


@dataclass(frozen=True)
class _Unconverted:
    """What `convert` is about to destroy."""

    preparation: _Preparation
    reference: nn.Module
    observers: Mapping[str, Any]
    fake_quantized: Callable[[Batch], Any] | None = None


_preparations: SideTable[_Preparation] = SideTable(
    copied=lambda past: dataclasses.replace(past, calibration=past.calibration.snapshot())
)
_fusions: SideTable[tuple[str, ...]] = SideTable(copied=lambda ops: ops)


def install() -> None:
    """torch imports all of this itself. `quantize` and `quantize_qat` call the functions wrapped here."""
    home = sys.modules.get(_HOME)
    if home is None:
        return
    entry_points: dict[str, Callable[..., Any]] = {
        "prepare": _preparing,
        "prepare_qat": _preparing,
        "convert": _converting,
        "quantize_dynamic": _quantizing_dynamically,
    }
    for name, around in entry_points.items():
        wrap(home, name, around)
        for alias in filter(None, map(sys.modules.get, _ALIASES)):
            setattr(alias, name, getattr(home, name))
    wrap_if_present(sys.modules["torch.ao.quantization.fuse_modules"], "_fuse_modules_helper", _fusing)
    record_assignments()
    explain_errors(explain)


def _fusing(real: Callable[..., Any], model: nn.Module, names: list[str], *args: Any, **kwargs: Any) -> Any:
    modules = dict(model.named_modules(remove_duplicate=False))
    result = real(model, names, *args, **kwargs)
    if capture.listener() and all(name in modules for name in names):
        _fusions[model.get_submodule(names[0])] = fused_ops([modules[name] for name in names])
    return result


def _caller() -> tuple[str, str]:
    """The module and the file that called the entry point."""
    frames = (
        (str(each.f_globals.get("__name__")), each.f_code.co_filename) for each in stack(sys._getframe())
    )
    between = ("qdqlint.worker.", "typing_extensions", "warnings", "_py_warnings")
    return next(each for each in frames if each[0] != _HOME and not each[0].startswith(between))


def _arguments(real: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any] | None:
    """With the model under `model`. None for a call that is not the script's, or that the library rejects."""
    if not capture.listener() or _caller()[0].startswith("torch.ao."):
        return None
    try:
        bound = inspect.signature(real).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    model = bound.args[0]
    return {**bound.arguments, "model": model} if isinstance(model, nn.Module) else None


def _read(model: nn.Module, dialect: str | None) -> _Preparation:
    where = user_location()
    config = (
        ConfigSource(dialect, where if is_user_file(_caller()[1]) else None, used=where) if dialect else None
    )
    fusions = {name: ops for name, module in model.named_modules() if (ops := _fusions.get(module))}
    return _Preparation(Rules(model), origins_of(model), fusions, config)


def _preparing(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    listener, arguments = capture.listener(), _arguments(real, args, kwargs)
    if not listener or not arguments:
        return real(*args, **kwargs)
    preparation = None
    with listener.guarded():
        preparation = _read(arguments["model"], "qat" if real.__name__ == "prepare_qat" else "static")
    with capture.paused():
        prepared = real(*args, **kwargs)
    if preparation:
        _preparations[prepared] = preparation
        watch_calls(prepared, _calibrating)
    listener.progress("Calibrating")
    return prepared


def _calibrating(prepared: nn.Module, batch: Batch) -> None:
    if (preparation := _preparations.get(prepared)) and (listener := capture.listener()):
        with listener.recording():
            preparation.calibration.add(batch)


def _converting(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = _arguments(real, args, kwargs)
    if not arguments or any(".qat." in cls.__module__ for cls in (arguments["mapping"] or {}).values()):
        return real(*args, **kwargs)
    model: nn.Module = arguments["model"]

    def snapshot() -> _Unconverted:
        preparation = _preparations.get(model) or _read(model, None)
        observers = {
            name: observer
            for name, module in model.named_modules()
            if is_observer(observer := getattr(module, "activation_post_process", None))
        }
        is_qat = any(isinstance(each, FakeQuantizeBase) and _is_trained(each) for each in model.modules())
        return _Unconverted(
            dataclasses.replace(preparation, rules=preparation.rules.with_late_ones(model)),
            twins.float_twin(model),
            observers,
            twins.fake_quantized(model) if is_qat else None,
        )

    return _watched(partial(real, *args, **kwargs), snapshot)


def _is_trained(fake_quantize: nn.Module) -> bool:
    """`prepare` puts fake quantization with a fixed range after a sigmoid, with or without QAT."""
    return "FixedQParams" not in type(fake_quantize).__name__


def _quantizing_dynamically(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = _arguments(real, args, kwargs)
    if not arguments:
        return real(*args, **kwargs)

    def snapshot() -> _Unconverted:
        preparation = _read(arguments["model"], "dynamic")
        preparation.rules.add_spec(arguments["qconfig_spec"], arguments["dtype"], user_location())
        return _Unconverted(preparation, twins.float_twin(arguments["model"]), {})

    return _watched(partial(real, *args, **kwargs), snapshot)


def _watched(convert: Callable[[], nn.Module], snapshot: Callable[[], _Unconverted]) -> nn.Module:
    listener = capture.listener()
    assert listener
    listener.progress("Converting")
    before = captured = None
    with listener.guarded():
        before = snapshot()
    with capture.paused():
        converted = convert()
    with listener.guarded():
        captured = before and _conversion_of(before, converted)
    if captured:
        listener.converted(captured)
    return converted


def _conversion_of(before: _Unconverted, converted: nn.Module) -> CapturedConversion:
    preparation, reference, twin = before.preparation, before.reference, twins.quantized_twin(converted)
    seen, survey = preparation.calibration.snapshot(), Survey(twin)
    if len(seen):
        survey.add(seen[0])
    counterparts = dict(twin.named_modules(remove_duplicate=False))
    pairs = pair_up(reference, counterparts, survey, preparation.origins, preparation.fusions)
    observers = {
        pair.layer.fqn: before.observers[pair.layer.module]
        for pair in pairs
        if pair.layer.module in before.observers and _is_observed(pair, survey)
    }
    if not survey.sightings:
        # We saw no input, so an observer without data beside others with some may be one that never runs.
        observers = {
            name: each for name, each in observers.items() if state_of(each) != "no data"
        } or observers
    fused = [pair.layer.module for pair in pairs if kernels.is_fused(pair.reference)]
    overrides, layers = preparation.rules.judge([_with_observer(each, observers) for each in pairs], fused)
    pairs = [dataclasses.replace(pair, layer=layer) for pair, layer in zip(pairs, layers, strict=True)]

    modules, is_qat = preparation.rules.modules, before.fake_quantized is not None
    run = Conversion(
        "eager",
        user_location(),
        model=type(converted).__name__,
        layers=tuple(layers),
        modules=modules,
        tree=tree_of(preparation.origins),
        overrides=tuple(overrides),
        config=preparation.config,
        calibration=judge_calibration(
            {name: [each] for name, each in observers.items()}, seen, bool(observers)
        ),
    )
    models = SurveyedPair(reference, twin, pairs, survey, partial(build_shadows, pairs, modules, is_qat))
    return CapturedConversion(
        run, models, converted, lambda: (reference, twin), seen, fake_quantized=before.fake_quantized
    )


def _is_observed(pair: Pair, survey: Survey) -> bool:
    """Whether the layer runs, and takes its scale from its observer."""
    if pair.counterpart is None or not kernels.has_static_output(pair.counterpart):
        return False
    return (pair.counterpart in survey.sightings or not survey.sightings) and "scalar" not in pair.layer.op


def _with_observer(pair: Pair, observers: Mapping[str, Any]) -> Layer:
    layer, output = pair.layer, pair.layer.output_qparams
    if output is None or layer.fqn not in observers:
        return layer
    scales = {"scale": output.scale, "scale_min": output.scale_min, "zero_point": output.zero_point}
    described = dataclasses.replace(describe_observer(observers[layer.fqn]), **scales)  # type: ignore[arg-type]
    return dataclasses.replace(layer, output_qparams=described)
