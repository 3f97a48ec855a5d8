"""Records how the user builds a `QConfigMapping`: where, and with which overrides."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from qdqlint.report import ConfigSource, Location
from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.usercode import stack, user_location
from qdqlint.worker.flows.config_history import RecordedOverride, history_of, recording_construction
from qdqlint.worker.flows.wrapping import arguments_of

_SETTERS: dict[str, Scope] = {
    "set_global": "global",
    "set_object_type": "type",
    "set_module_name_regex": "regex",
    "set_module_name": "name",
    "set_module_name_object_type_order": "operator",
}


class MultiMappings(list[Any]):
    """Every `QConfigMultiMapping` that the script has made."""


def record_mappings(library: ModuleType) -> None:
    capture.wrap_in_run(library.QConfigMapping, "__init__", recording_construction)
    for method, scope in _SETTERS.items():
        capture.wrap_in_run(library.QConfigMapping, method, partial(_setting, scope))


def record_multi_mappings(library: ModuleType) -> None:
    def constructing(run: Listener, real: Callable[..., None], mapping: Any, /) -> None:
        real(mapping)
        capture.state().part(MultiMappings).append(mapping)

    capture.wrap_in_run(library.QConfigMultiMapping, "__init__", constructing)


def _setting(scope: Scope, run: Listener, real: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, history = real(mapping, *args, **kwargs), history_of(mapping)
    _, *keys, qconfig = arguments_of(real, mapping, *args, **kwargs).values()
    callers = (frame.f_code.co_name for frame in stack(sys._getframe()))
    is_default = any(name.startswith("_get_default_qconfig_mapping") for name in callers)
    key, history.completed = keys[0] if len(keys) == 1 else tuple(keys), user_location()
    history.overrides += (RecordedOverride(scope, key, qconfig, history.completed, is_default=is_default),)
    return result


def overrides_of(mapping: Any, used: Location | None) -> list[RecordedOverride]:
    """The overrides that the mapping holds now, after those of the user's that a later one replaced."""
    tables: dict[Scope, dict[Any, Any]] = {
        "global": {(): mapping.global_qconfig},
        "type": mapping.object_type_qconfigs,
        "regex": mapping.module_name_regex_qconfigs,
        "name": mapping.module_name_qconfigs,
        "operator": mapping.module_name_object_type_order_qconfigs,
    }
    past = history_of(mapping).overrides
    latest = {(each.scope, each.key): each for each in past}
    replaced = (each for each in past if latest[each.scope, each.key] is not each and not each.is_default)
    found = [replace(each, is_replaced=True) for each in replaced if each.key in tables[each.scope]]
    for scope, table in tables.items():
        for key, qconfig in table.items():
            if scope != "global" or qconfig is not None or (scope, key) in latest:
                known = latest.get((scope, key), RecordedOverride(scope, key, qconfig, used))
                found.append(replace(known, config=qconfig))
    return found


def read(mapping: Any, used: Location | None) -> tuple[list[RecordedOverride], ConfigSource]:
    """The overrides and the source of what `prepare_fx` was given, which may be a dict."""
    from torch.ao.quantization import QConfigMapping

    if isinstance(mapping, dict):
        return overrides_of(QConfigMapping.from_dict(mapping), used), ConfigSource("fx-dict", used=used)
    return overrides_of(mapping, used), history_of(mapping).source("fx", used)
