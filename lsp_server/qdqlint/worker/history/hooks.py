"""Wraps every call that hands a model on, and keeps the model as it was on both sides of that call."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

from qdqlint.report.history import StepKind
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.calls import do_pending_work
from qdqlint.worker.capture.patching import when_imported
from qdqlint.worker.capture.replaced_tensors import unrepaired
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.in_place.snapshots import unshare_trainable
from qdqlint.worker.flows.wrapping import call_paused, wrap_optional
from qdqlint.worker.history import checkpoints
from qdqlint.worker.history.digests import is_observer
from qdqlint.worker.history.lineage import (
    Lineage,
    RecordedStep,
    StepCall,
    event_counts,
    lineage_of,
    own_lineage,
)
from qdqlint.worker.history.model_record import (
    Continuation,
    InPlaceCall,
    ModelRecord,
    OpenConversion,
    OpenConversions,
    keeping_versions,
    record_of,
)
from qdqlint.worker.history.repairs import repairing_in_place
from qdqlint.worker.history.versions import Version

_EAGER = "torch.ao.quantization.quantize"
_EAGER_ALIASES = ("torch.ao.quantization", "torch.quantization", "torch.quantization.quantize")
_IN_PLACE_QAT = "quantize_ for QAT"
"""It adds up with earlier calls of `quantize_`, to one conversion."""
_Real = Callable[..., Any]


def install() -> None:
    wrappers: dict[str, dict[str, _Real]] = {
        "torch.nn": {
            "Module.train": _training,
            "Module.state_dict": _saving,
            "Module.load_state_dict": _loading,
        },
        "torch.autograd": {"backward": _learning},
        "torch.export": {
            "export": partial(_exporting, "export"),
            "export_for_training": partial(_exporting, "export_for_training"),
            "ExportedProgram.run_decompositions": _handing_on,
            "ExportedProgram.module": _unpacking,
        },
        "torch.ao.quantization.fuse_modules": {"_fuse_modules": _fusing},
        _EAGER: {
            "prepare": partial(_stepping, "prepare", "prepare"),
            "prepare_qat": partial(_stepping, "prepare", "prepare_qat"),
            "convert": partial(_converting, "convert"),
            "quantize_dynamic": partial(_converting, "quantize_dynamic"),
        },
        "torch.ao.quantization.quantize_fx": {
            "fuse_fx": partial(_stepping, "fuse", "fuse_fx"),
            "_prepare_fx": _tracing,
            "_convert_fx": partial(_converting, "convert_fx"),
        },
        "torchao.quantization.pt2e.quantize_pt2e": {
            "prepare_pt2e": partial(_stepping, "prepare", "prepare_pt2e"),
            "prepare_qat_pt2e": partial(_stepping, "prepare", "prepare_qat_pt2e"),
            "convert_pt2e": partial(_converting, "convert_pt2e"),
        },
        "torchao.quantization.pt2e.export_utils": {
            "_move_exported_model_to_eval": partial(_switching, "move_exported_model_to_eval"),
            "_move_exported_model_to_train": partial(_switching, "move_exported_model_to_train"),
        },
        "torchao.quantization.quant_api": {"quantize_": _quantizing},
    }
    for name, arounds in wrappers.items():
        # A release that lacks one of these has no such step, so that is no gap.
        if name in sys.modules or not name.startswith("torch.") or name.endswith("_fx"):
            when_imported(name, partial(_wrap_all, arounds))


def wrap_repairs(module: ModuleType) -> None:
    wrap_optional(module, "repair_prepared", partial(_stepping, "repair", "repair_prepared"))
    wrap_optional(module, "repair_quantized", repairing_in_place)


def _wrap_all(arounds: Mapping[str, _Real], library: ModuleType) -> None:
    aliases = filter(None, map(sys.modules.get, _EAGER_ALIASES)) if library.__name__ == _EAGER else ()
    for name, around in arounds.items():
        wrap_optional(library, name, around)
    for alias in aliases:
        vars(alias).update({name: vars(library)[name] for name in arounds if name in vars(library)})


def _call_of(kind: StepKind, name: str) -> StepCall:
    for_training = (kind == "prepare" and "qat" in name.lower()) or name.endswith("train")
    return StepCall(kind, name, user_location(), event_counts().next_time(), for_training)


def _model_among(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> nn.Module | None:
    """None also for a model that has no values yet."""
    model = next((each for each in (*args[:1], *kwargs.values()) if isinstance(each, nn.Module)), None)
    if model is None or isinstance(model, torch.jit.ScriptModule):
        return None
    without_values = (FakeTensor, nn.UninitializedParameter)
    return None if any(x.is_meta or isinstance(x, without_values) for x in model.parameters()) else model


def _begin(run: Listener, model: nn.Module) -> tuple[Lineage, Version | None]:
    """The model's steps so far, and the model as it is now."""
    obstacles: list[str] = []
    with run.recording(), keeping_versions(obstacles.append), unrepaired(model):
        now = Version.of(model, like=own_lineage(model).latest)
        return lineage_of(model, now), now
    return Lineage(obstacle=next(iter(obstacles), None)), None


def _continuation(run: Listener, model: nn.Module) -> Continuation | None:
    """Before a step that is given `model`. None unless that has been converted."""
    if found := capture.state().fact(model, Continuation):
        return found
    do_pending_work(model)  # The step may change the model, or copy it.
    return _continuing(run, model, _followed(run, model))


def _continuing(
    run: Listener, model: nn.Module, followed: Iterable[tuple[str, nn.Module, ModelRecord]]
) -> Continuation | None:
    records = {prefix.removesuffix("."): record for prefix, _, record in followed}
    # The step will meet the same obstacle, and report it.
    with run.recording(), keeping_versions(lambda reason: None):
        return Continuation.of(records, partial(Version.of, model, rounds=True))
    return None


def _pass_on(continuation: Continuation | None, result: object) -> None:
    if continuation:
        capture.state().remember(result, continuation)


def _complete(run: Listener, lineage: Lineage, call: StepCall, before: Version | None, result: Any) -> None:
    state = capture.state()

    def give_up(reason: str) -> None:
        state.remember(result, Lineage(covered=lineage.covered, obstacle=reason))

    with run.recording(), keeping_versions(give_up), unrepaired(result):
        state.forget(result, ModelRecord)
        if before:
            lineage = lineage.then(RecordedStep(call, before, Version.of(result, like=before)))
        state.remember(result, lineage)


def _stepping(kind: StepKind, name: str, run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    if (model := _model_among(args, kwargs)) is None:
        return real(*args, **kwargs)
    continuation = None if name == _IN_PLACE_QAT else _continuation(run, model)
    call, (lineage, before) = _call_of(kind, name), _begin(run, model)
    result = real(*args, **kwargs)
    _complete(run, lineage, call, before, made := result if isinstance(result, nn.Module) else model)
    _pass_on(continuation, made)
    return result


def _is_qat(position: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return bool(args[position] if position < len(args) else kwargs.get("is_qat"))


def _fusing(run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    name = "fuse_modules_qat" if _is_qat(2, args, kwargs) else "fuse_modules"
    return _stepping("fuse", name, run, real, *args, **kwargs)


def _tracing(run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    name = "prepare_qat_fx" if _is_qat(2, args, kwargs) else "prepare_fx"
    return _stepping("prepare", name, run, real, *args, **kwargs)


def _converting(name: str, run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    if (model := _model_among(args, kwargs)) is None:
        return real(*args, **kwargs)
    opened, continuation = capture.state().part(OpenConversions), _continuation(run, model)
    opened.append(OpenConversion(_call_of("convert", name), continuation, *_begin(run, model)))
    try:
        return real(*args, **kwargs)
    finally:
        opened.pop()


def _quantizing(run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    config = next(iter(args[1:2]), kwargs.get("config"))
    step = getattr(config, "step", "")
    if str(getattr(step, "value", step)).startswith("prepare"):
        is_qat = "QAT" in type(config).__name__  # The others only add observers, to models of any size.
        return (
            _stepping("prepare", _IN_PLACE_QAT, run, real, *args, **kwargs)
            if is_qat
            else real(*args, **kwargs)
        )
    if (model := _model_among(args, kwargs)) is not None:
        capture.state().forget(model, InPlaceCall)
    return real(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Exported:
    """The run's fact about an exported program. The step ends when the script takes its module."""

    lineage: Lineage
    call: StepCall
    before: Version | None


def _exporting(name: str, run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    if (model := _model_among(args, kwargs)) is None:
        return real(*args, **kwargs)
    if followed := list(_followed(run, model)):
        for _, module, record in followed:
            record.examine(module, is_called=True)  # It is deployed as it is now.
        _pass_on(_continuing(run, model, followed), program := real(*args, **kwargs))
        return program
    if any(map(is_observer, model.modules())):  # Their rounding cannot be taken out of the graph.
        return real(*args, **kwargs)
    call, (lineage, before) = _call_of("export", name), _begin(run, model)
    program = real(*args, **kwargs)
    capture.state().remember(program, _Exported(lineage, call, before))
    return program


def _handing_on(run: Listener, real: _Real, program: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call_paused(real, program, *args, **kwargs)
    if exported := capture.state().fact(program, _Exported):
        capture.state().remember(result, exported)
    _pass_on(capture.state().fact(program, Continuation), result)
    return result


def _unpacking(run: Listener, real: _Real, program: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = real(program, *args, **kwargs)
    if exported := capture.state().fact(program, _Exported):
        _complete(run, exported.lineage, exported.call, exported.before, module)
    _pass_on(capture.state().fact(program, Continuation), module)
    return module


def _switching(name: str, run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    model = _model_among(args, kwargs)
    if model is None or not (record := capture.state().fact(model, ModelRecord)):
        return _stepping("switch", name, run, partial(call_paused, real), *args, **kwargs)
    record.examine(model)
    result = call_paused(real, *args, **kwargs)
    record.examine(model, _call_of("switch", name))
    return result


def _training(run: Listener, real: _Real, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = call_paused(real, model, *args, **kwargs)
    if model.training:
        capture.state().remember(model, _call_of("switch", "train"))
    return result


def _learning(run: Listener, real: _Real, /, *args: Any, **kwargs: Any) -> Any:
    event_counts().backward_passes += 1
    with run.recording():
        unshare_trainable()
    checkpoints.count_as_learning()
    return real(*args, **kwargs)


def _followed(run: Listener, model: nn.Module) -> Iterator[tuple[str, nn.Module, ModelRecord]]:
    """The converted models in `model`, itself included, each with the prefix of its keys."""
    state = capture.state()
    for name, module in list(model.named_modules()):
        if name and not (state.fact(module, ModelRecord) or state.fact(module, InPlaceCall)):
            continue
        record = None
        # The conversion will meet the same obstacle, and report it.
        with run.recording(), keeping_versions(lambda reason: None):
            record = record_of(module)
        if record:
            yield f"{name}." * bool(name), module, record


def _under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if str(key).startswith(prefix)}


def _saving(run: Listener, real: _Real, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    state = call_paused(real, model, *args, **kwargs)
    for prefix, module, record in () if torch._C._is_tracing() else _followed(run, model):
        record.examine(module)
        with run.recording():
            checkpoints.record_save(record, module, _under(kwargs.get("prefix", "") + prefix, state))
    return state


def _loading(run: Listener, real: _Real, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    followed = list(_followed(run, model))
    for _, module, record in followed:
        record.examine(module)
    result = real(model, *args, **kwargs)
    given, call = args[0] if args else kwargs["state_dict"], _call_of("load", "load_state_dict")
    missing, save = tuple(getattr(result, "missing_keys", ())), None
    with run.recording():
        save = checkpoints.save_behind(given)
        if not save:
            checkpoints.count_as_learning()
        elif not followed and kwargs.get("assign", args[2:3] == (True,)):
            checkpoints.adopt(model, save)
            followed = [("", model, save.record)]
        for prefix, _, record in followed:
            checkpoints.record_load(record, _under(prefix, given), call)
    for _, module, record in followed:
        record.examine(module, call if save or record.load is call else None, missing_keys=missing)
    return result
