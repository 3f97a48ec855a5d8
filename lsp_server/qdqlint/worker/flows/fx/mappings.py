"""Records how the user builds a `QConfigMapping`: where, and with which rules."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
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

_SETTERS: dict[str, Scope] = {
    "set_global": "global",
    "set_object_type": "type",
    "set_module_name_regex": "regex",
    "set_module_name": "name",
    "set_module_name_object_type_order": "operator",
}


@dataclass(frozen=True)
class Rule:
    scope: Scope
    key: Any
    qconfig: Any
    location: Location | None
    is_default: bool = False
    """Whether it came with one of torch's default mappings."""
    is_replaced: bool = False


_histories: SideTable[ConfigHistory[Rule]] = SideTable(copied=ConfigHistory.copy)
multi_mappings: list[Any] = []
"""Every `QConfigMultiMapping` that the script has made."""


def record_mappings(library: ModuleType) -> None:
    def constructing(real: Callable[..., None], mapping: Any, /) -> None:
        real(mapping)
        if capture.listener():
            location = user_location()
            _histories[mapping] = ConfigHistory(location, location)

    wrap(library.QConfigMapping, "__init__", constructing)
    for method, scope in _SETTERS.items():
        wrap(library.QConfigMapping, method, partial(_setting, scope))


def record_multi_mappings(library: ModuleType) -> None:
    def constructing(real: Callable[..., None], mapping: Any, /) -> None:
        real(mapping)
        if capture.listener():
            multi_mappings.append(mapping)

    wrap(library.QConfigMultiMapping, "__init__", constructing)


def _setting(scope: Scope, real: Callable[..., Any], mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(mapping, *args, **kwargs)
    if capture.listener() and (history := _histories.get(mapping)):
        _, *key, qconfig = inspect.signature(real).bind(mapping, *args, **kwargs).arguments.values()
        callers = (frame.f_code.co_name for frame in stack(sys._getframe()))
        is_default = any(name.startswith("_get_default_qconfig_mapping") for name in callers)
        history.completed = user_location()
        history.rules.append(
            Rule(scope, key[0] if len(key) == 1 else tuple(key), qconfig, history.completed, is_default)
        )
    return result


def rules_of(mapping: Any, used: Location | None) -> list[Rule]:
    """The rules that the mapping holds now, after those of the user's that a later one replaced."""
    tables: dict[Scope, dict[Any, Any]] = {
        "global": {(): mapping.global_qconfig},
        "type": mapping.object_type_qconfigs,
        "regex": mapping.module_name_regex_qconfigs,
        "name": mapping.module_name_qconfigs,
        "operator": mapping.module_name_object_type_order_qconfigs,
    }
    past = (_histories.get(mapping) or ConfigHistory()).rules
    latest = {(rule.scope, rule.key): rule for rule in past}
    replaced = (rule for rule in past if latest[rule.scope, rule.key] is not rule and not rule.is_default)
    rules = [
        dataclasses.replace(rule, is_replaced=True) for rule in replaced if rule.key in tables[rule.scope]
    ]
    for scope, table in tables.items():
        for key, qconfig in table.items():
            if scope != "global" or qconfig is not None or (scope, key) in latest:
                known = latest.get((scope, key), Rule(scope, key, qconfig, used))
                rules.append(dataclasses.replace(known, qconfig=qconfig))
    return rules


def source_of(mapping: Any, used: Location | None) -> ConfigSource:
    if isinstance(mapping, dict):
        return ConfigSource("fx-dict", used=used)
    return (_histories.get(mapping) or ConfigHistory()).source("fx", used)
