"""The user's `.qconfig` assignments and the entries of a `qconfig_spec`, and what each one really did."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.ao.quantization import DeQuantStub
from torch.ao.quantization import quantization_mappings as mappings
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.report import Layer, Location, Override
from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture.patching import observe
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import is_user_file, user_location

_QUANTIZABLE = ("linear", "conv")
_DYNAMIC_TYPES = (nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
_TOO_LATE = "it comes after `prepare`, which has given every module inside a qconfig of its own"


@dataclass(frozen=True, eq=False)
class _Assignment:
    location: Location | None
    excludes: bool


@dataclass(frozen=True, eq=False)
class _Rule:
    override: Override
    modules: tuple[str, ...]
    """Those that it is set on. What is inside them inherits it."""
    is_late: bool = False


_assignments: SideTable[tuple[_Assignment, ...]] = SideTable(copied=lambda history: history)


def record_assignments() -> None:
    def setting(module: nn.Module, name: str, value: Any) -> None:
        if name == "qconfig" and capture.listener():
            _note(module, value, sys._getframe(2))

    observe(nn.Module, "__setattr__", setting)


def _note(module: nn.Module, qconfig: Any, frame: FrameType) -> None:
    home = frame.f_globals.get("__name__", "")
    is_stub_argument = (
        home.endswith(".stubs") and frame.f_back and is_user_file(frame.f_back.f_code.co_filename)
    )
    if is_stub_argument or not home.startswith("torch."):
        where = user_location(frame)
        earlier = (each for each in _assignments.get(module) or () if each.location != _line(where))
        _assignments[module] = (*earlier, _Assignment(_line(where), qconfig is None))


def _line(location: Location | None) -> Location | None:
    return location and Location(location.path, location.line)


class Rules:
    """Read from a model before the library hands its qconfigs down. Weakest first."""

    def __init__(self, model: nn.Module) -> None:
        self._types = {name: type_before_parametrizations(each) for name, each in model.named_modules()}
        self._is_dynamic = False
        self._listed: tuple[type, ...] = ()
        self._known: set[_Assignment] = set()
        self._rules = list(self._assigned(model, is_late=False))

    def _assigned(self, model: nn.Module, is_late: bool) -> Iterator[_Rule]:
        for name, module in model.named_modules():
            history = (_assignments.get(module) or ()) if hasattr(module, "qconfig") else ()
            if not history and not is_late and hasattr(module, "qconfig") and not name:
                history = (_Assignment(None, module.qconfig is None),)
            for each in history:
                if not (is_late and each in self._known):
                    scope: Scope = "name" if name else "global"
                    yield _Rule(
                        Override(scope, name, each.location, "eager", each.excludes), (name,), is_late
                    )
            if not is_late:
                self._known.update(history)

    def with_late_ones(self, prepared: nn.Module) -> Rules:
        twin = object.__new__(Rules)
        vars(twin).update(vars(self), _rules=[*self._rules, *self._assigned(prepared, is_late=True)])
        return twin

    def add_spec(self, spec: Any, dtype: torch.dtype, location: Location | None) -> None:
        """That of `quantize_dynamic`, whose entries are weaker than assignments."""
        self._is_dynamic = True
        is_default = spec is None
        if is_default:
            spec = (
                _DYNAMIC_TYPES if dtype in (torch.qint8, torch.float16) else (nn.Embedding, nn.EmbeddingBag)
            )
        entries = dict(spec) if isinstance(spec, Mapping) else dict.fromkeys(spec, dtype)
        keys = sorted(entries, key=lambda key: (isinstance(key, str), str(key)))
        self._listed = tuple(key for key in keys if isinstance(key, type) and entries[key] is not None)

        def rule(scope: Scope, pattern: str, selected: Sequence[Any], excludes: bool = False) -> _Rule:
            modules = tuple(name for name, cls in self._types.items() if name in selected or cls in selected)
            return _Rule(Override(scope, pattern, location, "dynamic", excludes), modules)

        # Types that share one qconfig are, together, what the global config is to other flows.
        supported = mappings.get_default_dynamic_quant_module_mappings()
        common = [key for key in self._listed if key in supported and key in self._types.values()]
        common *= len({id(entries[key]) for key in self._listed}) == 1
        rules = [rule("global", "", common)] * bool(common)
        for key in keys:
            if key not in common and not is_default:
                scope: Scope = "name" if isinstance(key, str) else "type"
                rules.append(rule(scope, getattr(key, "__name__", str(key)), [key], entries[key] is None))
        self._rules = [*rules, *self._rules]

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(filter(None, self._types))

    def judge(self, layers: Sequence[Layer], fused: Sequence[str]) -> tuple[list[Override], list[Layer]]:
        """`fused` are the layers whose first member may hold a qconfig of its own."""
        reaches = [
            {layer.fqn: depth for layer in layers if (depth := _reach(rule, layer, fused)) is not None}
            for rule in self._rules
        ]
        winners: dict[str, int] = {}
        for layer in layers:
            in_force = (
                (reach[layer.fqn], index)
                for index, (rule, reach) in enumerate(zip(self._rules, reaches, strict=True))
                if layer.fqn in reach and (not rule.is_late or layer.module in rule.modules)
            )
            if best := max(in_force, default=None):
                winners[layer.fqn] = best[1]
        by_name = {layer.fqn: layer for layer in layers}

        def judged(index: int, rule: _Rule) -> Override:
            covered, excludes = tuple(reaches[index]), rule.override.excludes
            won = [name for name in covered if winners.get(name) == index]
            taken = tuple(name for name in won if by_name[name].quantized != excludes)
            rivals = [winners[name] for name in covered if name in winners and not won and not rule.is_late]
            failure = _TOO_LATE if rule.is_late and not won else None
            if won and not taken and not excludes:
                failure = self._no_kernel(by_name[won[0]])
            return dataclasses.replace(
                rule.override,
                covered=covered,
                taken=taken,
                beaten_by=next(iter(rivals), None),
                failure=failure,
            )

        overrides = [judged(index, rule) for index, rule in enumerate(self._rules)]
        described = [
            dataclasses.replace(
                layer,
                override=winners.get(layer.fqn),
                left_in_float=self._why_float(
                    layer, overrides[winners[layer.fqn]] if layer.fqn in winners else None
                ),
            )
            for layer in layers
        ]
        return self._excused(overrides), described

    def _excused(self, overrides: list[Override]) -> list[Override]:
        """A loop does its listener if any module takes it, and a `DeQuantStub` needs a qconfig too."""
        working = {each.location for each in overrides if each.taken}
        stubs = [f"{name}." for name, cls in self._types.items() if cls is DeQuantStub]

        def is_excused(rule: Override) -> bool:
            is_needed = rule.location in working or any(stub.startswith(f"{rule.pattern}.") for stub in stubs)
            return rule.dialect == "eager" and not rule.taken and is_needed

        return [dataclasses.replace(each, scope="filter") if is_excused(each) else each for each in overrides]

    def _why_float(self, layer: Layer, rule: Override | None) -> str | None:
        if layer.quantized or (rule and rule.excludes):
            return None
        cls = self._types.get(layer.module, nn.Module)
        if self._is_dynamic:
            is_meant = issubclass(cls, self._listed) or rule is not None
            return self._no_kernel(layer) if is_meant and issubclass(cls, _DYNAMIC_TYPES) else None
        if not layer.op.startswith(_QUANTIZABLE):
            return None
        return self._no_kernel(layer) if rule else "no qconfig is set on it, or on a module around it"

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


def _reach(rule: _Rule, layer: Layer, fused: Sequence[str]) -> int | None:
    """How close to the layer the rule is set: the length of the module's name."""
    name = f"{layer.module}.0" if layer.module in fused else layer.module
    return max(
        (len(each) for each in rule.modules if not each or f"{name}.".startswith(f"{each}.")), default=None
    )
