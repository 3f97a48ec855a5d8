"""Wraps the entry points. `quantize` and `quantize_qat` call the functions that are wrapped here."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from qdqlint.report import ConfigSource
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.calibration import record_calibration
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.failures import explain_errors
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.flows.eager.conversion import EagerPreparation, PendingConversion
from qdqlint.worker.flows.eager.mistakes import explain
from qdqlint.worker.flows.eager.overrides import EagerOverrides, record_assignments
from qdqlint.worker.flows.eager.pairing import fused_ops
from qdqlint.worker.flows.wrapping import arguments_of, attempt, call_paused, report, wrap_optional

_HOME = "torch.ao.quantization.quantize"
_ALIASES = ("torch.ao.quantization", "torch.quantization", "torch.quantization.quantize")

_Call = Callable[[], nn.Module]
"""The script's call of an entry point, with capturing paused."""


class _FusedOps(tuple[str, ...]):
    """The ops that `fuse_modules` has put into a module."""


def wrap_entry_points(torch: ModuleType) -> None:
    if (home := sys.modules.get(_HOME)) is None:  # torch imports it itself, for as long as it has it.
        return
    for name, handle in {
        "prepare": partial(_preparing, "static"),
        "prepare_qat": partial(_preparing, "qat"),
        "convert": _converting,
        "quantize_dynamic": _quantizing_dynamically,
    }.items():
        capture.wrap_in_run(home, name, partial(_entering, handle))
        for alias in filter(None, map(sys.modules.get, _ALIASES)):
            setattr(alias, name, getattr(home, name))
    wrap_optional(sys.modules["torch.ao.quantization.fuse_modules"], "_fuse_modules_helper", _fusing)
    record_assignments()
    explain_errors(explain)


def _fusing(run: Listener, real: Any, model: nn.Module, names: list[str], *args: Any, **kwargs: Any) -> Any:
    modules = dict(model.named_modules(remove_duplicate=False))
    result = real(model, names, *args, **kwargs)
    if all(name in modules for name in names):
        ops = _FusedOps(fused_ops([modules[name] for name in names]))
        capture.state().remember(model.get_submodule(names[0]), ops)
    return result


def _entering(handle: Any, run: Listener, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives `handle` the script's own calls that quantize, unless the library is going to reject them."""
    try:
        arguments = arguments_of(real, *args, **kwargs)
    except TypeError:
        return real(*args, **kwargs)
    model = next(iter(arguments.values()))
    mapping = arguments["mapping"] if handle is _converting else None
    swaps_for_qat = any(".qat." in cls.__module__ for cls in (mapping or {}).values())
    if _caller()[0].startswith("torch.ao.") or not isinstance(model, nn.Module) or swaps_for_qat:
        return real(*args, **kwargs)
    return handle(run, model, arguments, partial(call_paused, real, *args, **kwargs))


def _caller() -> tuple[str, str]:
    """The module and the file that called the entry point."""
    frames = (
        (str(each.f_globals.get("__name__")), each.f_code.co_filename) for each in stack(sys._getframe())
    )
    between = ("qdqlint.worker.", "typing_extensions", "warnings", "_py_warnings")
    return next(each for each in frames if each[0] != _HOME and not each[0].startswith(between))


def _read(model: nn.Module, dialect: str | None) -> EagerPreparation:
    used = user_location()
    built = used if is_user_file(_caller()[1]) else None
    fusions = {
        name: tuple(ops)
        for name, each in model.named_modules()
        if (ops := capture.state().fact(each, _FusedOps))
    }
    config = ConfigSource(dialect, built, used=used) if dialect else None
    return EagerPreparation(EagerOverrides(model), origins_of(model), fusions, config)


def _preparing(dialect: str, run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    preparation, prepared = attempt(run, _read, model, dialect), call()
    if preparation:
        capture.state().remember(prepared, preparation)
        record_calibration(prepared)
    run.progress("Calibrating")
    return prepared


def _converting(run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    def begin() -> PendingConversion:
        preparation = capture.state().fact(model, EagerPreparation) or _read(model, None)
        overrides = preparation.overrides.with_late_ones(model)
        return PendingConversion(model, dataclasses.replace(preparation, overrides=overrides))

    return _convert(run, begin, call)


def _quantizing_dynamically(run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    def begin() -> PendingConversion:
        preparation = _read(model, "dynamic")
        preparation.overrides.add_spec(arguments["qconfig_spec"], arguments["dtype"], user_location())
        return PendingConversion(model, preparation, is_dynamic=True)

    return _convert(run, begin, call)


def _convert(run: Listener, begin: Callable[[], PendingConversion], call: _Call) -> nn.Module:
    run.progress("Converting")
    pending, converted = attempt(run, begin), call()
    if pending:
        report(run, partial(pending.complete, converted))
    return converted
