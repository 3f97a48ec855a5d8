"""Records how the user builds a quantizer: where, and with which rules."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from qdqlint.report import ConfigSource, Location
from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import stack, user_location
from qdqlint.worker.flows.config_history import ConfigHistory
from qdqlint.worker.flows.pt2e import arm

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


@dataclass(frozen=True)
class Rule:
    scope: Scope
    key: Any
    config: Any
    location: Location | None
    quantizer: Any = None


_histories: SideTable[ConfigHistory[Rule]] = SideTable(copied=ConfigHistory.copy)


def record_quantizers(module: ModuleType) -> None:
    def subclassed(cls: type, /, **kwargs: Any) -> None:
        for name, value in list(vars(cls).items()):
            if inspect.isfunction(value) and name.startswith("set_"):
                wrap(cls, name, partial(_setting, name))

    def constructing(cls: type, *args: Any, **kwargs: Any) -> Any:
        quantizer: Any = object.__new__(cls)
        location = user_location()
        _histories[quantizer] = ConfigHistory(location, location)
        return quantizer

    module.Quantizer.__init_subclass__ = classmethod(subclassed)
    module.Quantizer.__new__ = staticmethod(constructing)


def _setting(method: str, real: Callable[..., Any], quantizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    history = _histories.get(quantizer)
    if not capture.listener() or history is None:
        return real(quantizer, *args, **kwargs)
    with capture.paused():  # An override that calls `super()` is still one rule.
        result = real(quantizer, *args, **kwargs)
    if dialect_of(result) == "arm":
        _histories[result] = history  # Some of Arm's methods return the quantizer inside.
    location = user_location()
    if not _is_under_construction(quantizer):
        history.completed = location
    if scope := _SCOPES.get(method):
        values = list(inspect.signature(real).bind(quantizer, *args, **kwargs).arguments.values())[1:]
        if values:
            values = values[::-1] if method == "set_node_finder" else values
            key = None if scope == "global" else values[0]
            history.rules.append(Rule(scope, key, values[-1], location))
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


def rules_of(quantizer: Any) -> list[Rule]:
    histories = ((member, _histories.get(member) or ConfigHistory()) for member in members_of(quantizer))
    return [dataclasses.replace(rule, quantizer=member) for member, past in histories for rule in past.rules]


def source_of(quantizer: Any, used: Location | None) -> ConfigSource:
    history = _histories.get(quantizer) or ConfigHistory()
    dialect = "arm-legacy" if arm.is_legacy(quantizer) else dialect_of(quantizer)
    return ConfigSource(dialect, history.built, history.completed, used)
