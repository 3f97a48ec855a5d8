"""Records how the user builds a quantizer: where, and with which overrides."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.usercode import stack, user_location
from qdqlint.worker.flows.config_history import RecordedOverride, begin_history, history_of
from qdqlint.worker.flows.wrapping import call_paused

_SCOPES: dict[str, Scope] = {
    "set_global": "global",
    "set_module_name": "name",
    "set_module_name_qconfig": "name",
    "set_module_type": "type",
    "set_module_type_qconfig": "type",
    "set_operator_type": "operator",
    "set_function_type_qconfig": "operator",
    "set_node_target": "nodes",
    "set_node_name": "nodes",
    "set_node_finder": "nodes",
    "set_filter_function": "filter",
}
_DIALECTS = {
    "XNNPACKQuantizer": "xnnpack",
    "X86InductorQuantizer": "x86",
    "TOSAQuantizer": "arm",
    "_TOSAQuantizerV2": "arm",
    "ComposableQuantizer": "composable",
}


def record_quantizers(module: ModuleType) -> None:
    def subclassed(cls: type, /, **kwargs: Any) -> None:
        for name, value in list(vars(cls).items()):
            if inspect.isfunction(value) and name.startswith("set_"):
                capture.wrap_in_run(cls, name, partial(_setting, name))

    def constructing(cls: type, *args: Any, **kwargs: Any) -> Any:
        quantizer: Any = object.__new__(cls)
        begin_history(quantizer)
        return quantizer

    module.Quantizer.__init_subclass__ = classmethod(subclassed)
    module.Quantizer.__new__ = staticmethod(constructing)


def _setting(method: str, run: Listener, real: Any, quantizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call_paused(real, quantizer, *args, **kwargs)  # A setter that calls `super()` is one override.
    history = history_of(quantizer)
    if dialect_of(result) == "arm":
        capture.state().remember(result, history)  # Some of Arm's methods return the quantizer inside.
    location = user_location()
    if not _is_under_construction(quantizer):
        history.completed = location
    if scope := _SCOPES.get(method):
        values = list(inspect.signature(real).bind(quantizer, *args, **kwargs).arguments.values())[1:]
        if values:
            values = values[::-1] if method == "set_node_finder" else values
            key = None if scope == "global" else values[0]
            history.overrides += (RecordedOverride(scope, key, values[-1], location),)
    return result


def _is_under_construction(quantizer: Any) -> bool:
    constructors = (frame for frame in stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    return any(frame.f_locals.get("self") is quantizer for frame in constructors)


def dialect_of(quantizer: Any) -> str:
    known = (_DIALECTS.get(cls.__name__) for cls in type(quantizer).__mro__ if cls.__module__ != "__main__")
    return next(filter(None, known), "custom")


def members_of(quantizer: Any) -> Iterator[Any]:
    if dialect_of(quantizer) == "composable":
        for member in quantizer.quantizers:
            yield from members_of(member)
    else:
        yield quantizer


def overrides_of(quantizer: Any) -> list[RecordedOverride]:
    recorded = ((member, each) for member in members_of(quantizer) for each in history_of(member).overrides)
    return [dataclasses.replace(each, quantizer=member) for member, each in recorded]
