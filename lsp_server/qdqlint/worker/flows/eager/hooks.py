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
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.failures import explain_errors
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.flows import wrapping
from qdqlint.worker.flows.eager.conversion import EagerPreparation, begin_conversion
from qdqlint.worker.flows.eager.fusible import NORMS
from qdqlint.worker.flows.eager.mistakes import explain
from qdqlint.worker.flows.eager.overrides import EagerOverrides, record_assignments
from qdqlint.worker.flows.eager.pairing import fused_ops
from qdqlint.worker.flows.wrapping import arguments_of, attempt, call_paused

_HOME = "torch.ao.quantization.quantize"
_ALIASES = ("torch.ao.quantization", "torch.quantization", "torch.quantization.quantize")

_Call = Callable[[], nn.Module]
"""The script's call of an entry point."""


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
    wrapping.wrap_optional(sys.modules["torch.ao.quantization.fuse_modules"], "_fuse_modules_helper", _fusing)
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
    return handle(run, model, arguments, partial(real, *args, **kwargs))


def _caller() -> tuple[str, str]:
    """The module and the file that called the entry point."""
    between = ("qdqlint.worker.", "typing_extensions", "warnings", "_py_warnings")
    frames = ((str(x.f_globals.get("__name__")), x.f_code.co_filename) for x in stack(sys._getframe()))
    return next(each for each in frames if each[0] != _HOME and not each[0].startswith(between))


def _read(model: nn.Module, dialect: str | None) -> EagerPreparation:
    used = user_location()
    built = used if is_user_file(_caller()[1]) else None
    facts = ((name, capture.state().fact(each, _FusedOps)) for name, each in model.named_modules())
    fusions = {name: tuple(ops) for name, ops in facts if ops}
    needs_eval = dialect == "static" and any(x.training for x in model.modules() if isinstance(x, NORMS))
    config = ConfigSource(dialect, built, used=used, needs_eval=needs_eval) if dialect else None
    return EagerPreparation(EagerOverrides(model), origins_of(model), fusions, config)


def _preparing(dialect: str, run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    preparation, prepared = attempt(run, _read, model, dialect), call_paused(call)
    wrapping.begin_calibration(run, prepared, preparation)
    return prepared


def _converting(run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    def begin() -> wrapping.Describe:
        preparation = capture.state().fact(model, EagerPreparation) or _read(model, None)
        overrides = preparation.overrides.with_late_ones(model)
        return begin_conversion(model, dataclasses.replace(preparation, overrides=overrides))

    return wrapping.converting(run, begin, call)


def _quantizing_dynamically(run: Listener, model: nn.Module, arguments: Any, call: _Call) -> nn.Module:
    def begin() -> wrapping.Describe:
        preparation = _read(model, "dynamic")
        preparation.overrides.add_spec(arguments["qconfig_spec"], arguments["dtype"], user_location())
        return begin_conversion(model, preparation, is_dynamic=True)

    return wrapping.converting(run, begin, call)
