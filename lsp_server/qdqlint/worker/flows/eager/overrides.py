"""The user's `.qconfig` assignments and the entries of a `qconfig_spec`, and what each one really did."""

from __future__ import annotations

import copy
import dataclasses
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.ao.quantization import DeQuantStub
from torch.ao.quantization import quantization_mappings as mappings
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.report import Layer, Location, Override
from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture.patching import observe
from qdqlint.worker.capture.usercode import is_user_file, user_location
from qdqlint.worker.flows.config_history import ConfigHistory, RecordedOverride, history_of
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.native.kernels import is_fused
from qdqlint.worker.flows.overrides import ConfigChoice, Match, resolve, winner

_QUANTIZABLE = ("linear", "conv")
_DYNAMIC_TYPES = (nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_TOO_LATE = "it comes after `prepare`, which has given every module inside a qconfig of its own"


class _Entry(NamedTuple):
    override: Override
    modules: tuple[str, ...]
    """Those that it is set on. What is inside them inherits it."""
    is_late: bool = False
    is_on_original: bool = False
    """Whether it was set on the model that `prepare` had copied by then."""


def record_assignments() -> None:
    def setting(module: nn.Module, name: str, value: Any) -> None:
        if name == "qconfig" and capture.listener():
            _note(module, value, sys._getframe(2))

    observe(nn.Module, "__setattr__", setting)


def _note(module: nn.Module, qconfig: Any, frame: FrameType) -> None:
    home, caller = frame.f_globals.get("__name__", ""), frame.f_back
    is_stub_argument = home.endswith(".stubs") and caller and is_user_file(caller.f_code.co_filename)
    if is_stub_argument or not home.startswith("torch."):
        where = user_location(frame)
        line = where and Location(where.path, where.line)
        earlier = (each for each in history_of(module).overrides if each.location != line)
        made = RecordedOverride("name", None, qconfig, line)
        capture.state().remember(module, ConfigHistory(overrides=(*earlier, made)))


def _assignments(model: nn.Module) -> list[tuple[str, RecordedOverride]]:
    modules = ((name, each) for name, each in model.named_modules() if hasattr(each, "qconfig"))
    return [(name, made) for name, each in modules for made in history_of(each).overrides]


def _entry(name: str, made: RecordedOverride, is_late: bool = False) -> _Entry:
    override = Override("name" if name else "global", name, made.location, "eager", made.config is None)
    return _Entry(override, (name,), is_late)


class EagerOverrides:
    """A model's overrides, the weakest first. They are read before the library hands its qconfigs down."""

    def __init__(self, model: nn.Module) -> None:
        self._types = {name: type_before_parametrizations(each) for name, each in model.named_modules()}
        self.modules = tuple(filter(None, self._types))
        self._original = weakref.ref(model)
        self._is_dynamic = False
        self._listed: tuple[type, ...] = ()
        found = _assignments(model)
        if hasattr(model, "qconfig") and all(name for name, _ in found):
            found.insert(0, ("", RecordedOverride("global", None, model.qconfig, None)))
        self._known = {made for _, made in found}
        self._entries = [_entry(name, made) for name, made in found]

    def with_late_ones(self, prepared: nn.Module) -> EagerOverrides:
        """A copy with the assignments that were made after `prepare`."""
        late = self._new_in(prepared)
        if (original := self._original()) is not None and original is not prepared:
            late += [each._replace(is_on_original=True) for each in self._new_in(original)]
        extended = copy.copy(self)
        extended._entries = [*self._entries, *late]
        return extended

    def _new_in(self, model: nn.Module) -> list[_Entry]:
        return [_entry(name, made, True) for name, made in _assignments(model) if made not in self._known]

    def too_late(self, resolved: Sequence[Override]) -> tuple[Location, ...]:
        """The lines of the assignments that did nothing because they came after `prepare`."""
        idle = (each for each in resolved if each.failure == _TOO_LATE and each.scope != "filter")
        return tuple(dict.fromkeys(each.location for each in idle if each.location))

    def add_spec(self, spec: Any, dtype: torch.dtype, location: Location | None) -> None:
        """Adds the `qconfig_spec` of `quantize_dynamic`, whose entries are weaker than assignments."""
        self._is_dynamic = True
        is_default = spec is None
        if is_default:
            spec = _DYNAMIC_TYPES if dtype in (torch.qint8, torch.float16) else _EMBEDDINGS
        entries = dict(spec) if isinstance(spec, Mapping) else dict.fromkeys(spec, dtype)
        keys = sorted(entries, key=lambda key: (isinstance(key, str), str(key)))
        self._listed = tuple(key for key in keys if isinstance(key, type) and entries[key] is not None)

        def entry(scope: Scope, pattern: str, selected: Sequence[Any], excludes: bool = False) -> _Entry:
            modules = tuple(name for name, cls in self._types.items() if name in selected or cls in selected)
            return _Entry(Override(scope, pattern, location, "dynamic", excludes), modules)

        # Types that share one qconfig are, together, what the global config is to other flows.
        supported = mappings.get_default_dynamic_quant_module_mappings()
        common = [key for key in self._listed if key in supported and key in self._types.values()]
        common *= len({id(entries[key]) for key in self._listed}) == 1
        added = [entry("global", "", common)] * bool(common)
        for key in keys:
            if key not in common and not is_default:
                scope: Scope = "name" if isinstance(key, str) else "type"
                added.append(entry(scope, getattr(key, "__name__", str(key)), [key], entries[key] is None))
        self._entries = [*added, *self._entries]

    def resolve(self, pairs: Sequence[LayerPair]) -> tuple[tuple[Override, ...], list[LayerPair]]:
        """What each override did, and the layers with their override and the reason why they are in float."""
        choices, explained = [self._choice(pair) for pair in pairs], []
        for pair, choice in zip(pairs, choices, strict=True):
            index = winner(choice.matches)
            reason = self._why_float(pair.layer, None if index is None else self._entries[index].override)
            if index is None and choice.matches:  # Its qconfig came too late, which is reported on that line.
                reason = None
            explained.append(pair.with_layer(override=index, left_in_float=reason))

        def why_ignored(index: int, override: Override) -> str | None:
            if won := next((pair.layer for pair in explained if pair.layer.override == index), None):
                return None if override.excludes else self._no_kernel(won)
            return _TOO_LATE if self._entries[index].is_late else None

        overrides = resolve([each.override for each in self._entries], choices, why_ignored)
        return self._excused(overrides), explained

    def _choice(self, pair: LayerPair) -> ConfigChoice:
        """The override that is set closest to the layer wins, and then the latest."""
        layer, matches = pair.layer, []
        path = f"{layer.module}.0." if is_fused(pair.reference) else f"{layer.module}."
        for index, (_, modules, is_late, is_on_original) in enumerate(self._entries):
            if depths := [len(each) for each in modules if not each or path.startswith(f"{each}.")]:
                is_read = not is_late or (layer.module in modules and not is_on_original)
                matches.append(Match(index, (-max(depths), -index), is_read))
        return ConfigChoice(layer.fqn, layer.quantized, matches)

    def _excused(self, overrides: Sequence[Override]) -> tuple[Override, ...]:
        """An assignment in a loop is of use if any module takes it. A `DeQuantStub` needs a qconfig too."""
        working = {each.location for each in overrides if each.taken}
        stubs = [f"{name}." for name, cls in self._types.items() if cls is DeQuantStub]

        def excused(each: Override) -> Override:
            holds_a_stub = any(stub.startswith(f"{each.pattern}.") for stub in stubs)
            is_needed = each.location in working or (holds_a_stub and each.failure != _TOO_LATE)
            is_excused = each.dialect == "eager" and not each.taken and is_needed
            return dataclasses.replace(each, scope="filter") if is_excused else each

        return tuple(map(excused, overrides))

    def _why_float(self, layer: Layer, override: Override | None) -> str | None:
        if layer.quantized or (override and override.excludes):
            return None
        cls = self._types.get(layer.module, nn.Module)
        if self._is_dynamic:
            is_meant = issubclass(cls, self._listed) or override is not None
            return self._no_kernel(layer) if is_meant and issubclass(cls, _DYNAMIC_TYPES) else None
        if not layer.op.startswith(_QUANTIZABLE):
            return None
        return self._no_kernel(layer) if override else "no qconfig is set on it, or on a module around it"

    def _no_kernel(self, layer: Layer) -> str:
        cls = self._types.get(layer.module, nn.Module)
        known = (
            mappings.get_default_dynamic_quant_module_mappings()
            if self._is_dynamic
            else mappings.get_default_static_quant_module_mappings()
        )
        if not layer.module:
            return "only submodules are swapped, never the model itself; wrap it in an nn.Sequential"
        if cls in known:
            return "the `mapping` or the `allow_list` of the call leaves its class out"
        if base := next((each for each in cls.__mro__ if each in known), None):
            return f"{cls.__name__} is a subclass of {base.__name__}, and modules are swapped by exact class"
        return f"eager mode has no {'dynamically ' * self._is_dynamic}quantized {cls.__name__}"
