"""Keeps the float model that a recipe's quantizers start from, which its transforms may have changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from compressed_tensors.quantization import QuantizationMetadata
from llmcompressor.core import EventType
from llmcompressor.modifiers.quantization import QuantizationMixin, QuantizationModifier
from torch import nn

from qdqlint.worker import capture
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.snapshots import ModuleSnapshot, float_state

_QPARAMS = (*QuantizationMetadata.all_qparam_names(), "q_scale")
_ADDED = frozenset(
    [("_parameters", name) for name in _QPARAMS]
    + [("__dict__", "forward"), ("__dict__", "quantization_scheme")]
)


class FloatWeights:
    """A pipeline may transform and round one block at a time, so no moment has the whole transformed model.

    Each module is therefore kept when the first quantizer gets to it.
    """

    def __init__(self, model: nn.Module, modifiers: Sequence[Any], packs: bool) -> None:
        first = next(index for index, each in enumerate(modifiers) if isinstance(each, QuantizationMixin))
        is_quantized = any(hasattr(module, "quantization_scheme") for module in model.modules())
        self.transforms = modifiers[: 0 if is_quantized else first]
        self._overwrites = packs or any(
            type(each) is not QuantizationModifier for each in modifiers[len(self.transforms) :]
        )
        self._model = model
        self._snapshots: dict[nn.Module, ModuleSnapshot] = {}
        if not self.transforms:
            self._keep(model.modules())

    def before_event(self, modifier: Any, event: Any, modules: Iterable[nn.Module] = ()) -> None:
        if isinstance(modifier, QuantizationMixin):
            self._keep(self._model.modules() if event.type_ == EventType.CALIBRATION_END else modules)

    def _keep(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            # Any recipe may round the weight of a norm, since it swaps some kinds for the time.
            if module not in self._snapshots and (self._overwrites or not matrices(module)):
                own = {name: x for name, x in module.named_parameters(recurse=False) if name not in _QPARAMS}
                if own:
                    self._snapshots[module] = ModuleSnapshot(module, by_value=True, parameters=own)

    def keep_changes(self) -> None:
        """Tells each module what it takes to be in float again."""
        for module in self._model.modules():
            if snapshot := self._snapshots.pop(module, None):
                snapshot.keep_changes(module)
            if hasattr(module, "quantization_scheme"):
                _undo_later(module, _ADDED)
            if hasattr(module, "kv_cache"):
                _detach_cache(module)


def _detach_cache(attention: nn.Module) -> None:
    """The cache would round by the user's own module. Without it, the queries must not be rotated."""
    hooks = attention._forward_pre_hooks.items()
    _undo_later(attention, {("_forward_pre_hooks", key) for key, x in hooks if "kv_cache" in repr(x)})
    if queries := attention._modules.get("impl"):
        _undo_later(queries, {("_forward_pre_hooks", key) for key in queries._forward_pre_hooks})


def _undo_later(module: nn.Module, members: Iterable[tuple[str, object]]) -> None:
    state = float_state(module)
    capture.state().remember(module, replace(state, added=state.added.union(members)))
