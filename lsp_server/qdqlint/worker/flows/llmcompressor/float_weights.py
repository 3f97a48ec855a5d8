"""Keeps the float model that a recipe's quantizers start from, which its transforms may have changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from compressed_tensors.quantization import QuantizationMetadata
from compressed_tensors.utils.match import match_named_modules
from llmcompressor.core import EventType
from llmcompressor.modifiers.quantization import QuantizationMixin, QuantizationModifier
from torch import nn

from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.snapshots import ModuleSnapshot, undo_later
from qdqlint.worker.flows.llmcompressor.modules import has_schemes

_TRANSFORMS = "llmcompressor.modifiers.transform."
_QPARAMS = (*QuantizationMetadata.all_qparam_names(), "q_scale")
_ADDED = frozenset(
    [("_parameters", name) for name in _QPARAMS]
    + [("__dict__", "forward"), ("__dict__", "quantization_scheme")]
)


def is_transform(modifier: Any) -> bool:
    """Whether it is meant to keep the model's function, as SmoothQuant, AWQ and rotations are."""
    return any(cls.__module__.startswith(_TRANSFORMS) for cls in type(modifier).__mro__)


class FloatWeights:
    """A pipeline may transform and round one block at a time, so no moment has the whole transformed model.

    Each module is therefore kept only when a modifier is about to overwrite it with a rounded weight.
    """

    def __init__(self, model: nn.Module, modifiers: Sequence[Any], packs: bool) -> None:
        self._model, self._packs = model, packs
        self._snapshots: dict[nn.Module, ModuleSnapshot] = {}
        first = next(index for index, each in enumerate(modifiers) if isinstance(each, QuantizationMixin))
        self._later = {id(each) for each in modifiers[first:] if not is_transform(each)}
        if has_schemes(model) or len(self._later) == len(modifiers):
            # Any recipe may round the weight of a norm, since it swaps some kinds for the time.
            overwrites = any(map(self._overwrites, modifiers))
            self._keep(each for each in model.modules() if overwrites or not matrices(each))

    def _overwrites(self, modifier: Any) -> bool:
        return self._packs or type(modifier) is not QuantizationModifier

    def before_event(self, modifier: Any, event: Any, modules: Iterable[nn.Module]) -> None:
        if id(modifier) not in self._later or not self._overwrites(modifier):
            return
        reached = set(self._model.modules() if event.type_ == EventType.CALIBRATION_END else modules)
        if reached and isinstance(modifier, QuantizationMixin):
            targets = match_named_modules(self._model, modifier.resolved_targets, modifier.ignore)
            reached.intersection_update(module for _, module in targets)
        self._keep(reached)

    def _keep(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            own = {name: x for name, x in module.named_parameters(recurse=False) if name not in _QPARAMS}
            if own and module not in self._snapshots:
                self._snapshots[module] = ModuleSnapshot(module, by_value=True, parameters=own)

    def keep_changes(self) -> None:
        """Tells each module what it takes to be in float again."""
        for module in self._model.modules():
            if snapshot := self._snapshots.pop(module, None):
                snapshot.keep_changes(module)
            if hasattr(module, "quantization_scheme"):
                undo_later(module, _ADDED)
            if hasattr(module, "kv_cache"):
                _detach_cache(module)


def _detach_cache(attention: nn.Module) -> None:
    """The cache would round by the user's own module. Without it, the queries must not be rotated."""
    hooks = attention._forward_pre_hooks.items()
    undo_later(attention, {("_forward_pre_hooks", key) for key, x in hooks if "kv_cache" in repr(x)})
    if queries := attention._modules.get("impl"):
        undo_later(queries, {("_forward_pre_hooks", key) for key in queries._forward_pre_hooks})
