"""Finds the converted model that a loaded state dict was taken from, if this run took it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.capture import calls
from qdqlint.worker.compare.nesting import named_tensors
from qdqlint.worker.history.digests import Checksum, checksum
from qdqlint.worker.history.lineage import StepCall, event_counts
from qdqlint.worker.history.model_record import ModelRecord, Revision

_LEAST_SHARE = 0.8
"""Of its tensors. Another calibration of the same float model shares the weights, but not the scales."""
_MOST_SAVES = 16


@dataclass(frozen=True)
class Save:
    """A state dict that the script took of a converted model."""

    record: ModelRecord
    source: ModelRecord | None
    revisions: tuple[Revision, ...]
    model: weakref.ref[nn.Module]
    tensors: frozenset[Checksum]


class Saves(list[Save]):
    """The latest is the last."""


def record_save(record: ModelRecord, model: nn.Module, state: Mapping[str, Any]) -> None:
    saves = capture.state().part(Saves)
    saves.append(Save(record, record.source, tuple(record.revisions), weakref.ref(model), _checksums(state)))
    del saves[:-_MOST_SAVES]


def save_behind(state: Mapping[str, Any]) -> Save | None:
    """By its values, so that neither a file nor renamed keys hide where they come from."""
    saves = capture.state().part(Saves)
    tensors = _checksums(state) if saves and is_quantized(state) else frozenset()
    best = max(reversed(saves), key=lambda each: len(tensors & each.tensors), default=None)
    return best if best and tensors and len(tensors & best.tensors) >= _LEAST_SHARE * len(tensors) else None


def _checksums(state: Mapping[str, Any]) -> frozenset[Checksum]:
    return frozenset(checksum(tensor) for _, tensor in named_tensors(state, ""))


def is_quantized(state: Mapping[str, Any]) -> bool:
    def holds_integers(tensor: Tensor) -> bool:
        is_narrow = tensor.dim() > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool
        return is_narrow or tensor.is_quantized or type(tensor).__module__.startswith("torchao")

    is_packed = any("_packed_params" in str(key) or "_all_weight_values" in str(key) for key in state)
    return is_packed or any(holds_integers(tensor) for _, tensor in named_tensors(state, ""))


def record_load(record: ModelRecord, state: Mapping[str, Any], call: StepCall) -> None:
    """Gives a converted model the past of the weights that were loaded into it."""
    save = save_behind(state)
    if save and save.record is not record:
        record.source, record.revisions, record.load = save.source, list(save.revisions), call
    elif not save and is_quantized(state):
        record.source, record.load = None, call


def adopt(model: nn.Module, save: Save) -> None:
    """A float model that was assigned quantized weights is the saved model from now on."""
    capture.state().remember(model, save.record)
    calls.before_next_call(model, partial(_watch_like, save))


def _watch_like(save: Save, model: nn.Module) -> None:
    if (saved := save.model()) is not None:
        calls.do_pending_work(saved)  # Its conversion is reported at its first call, which may never come.
    if save.record.watch:
        save.record.watch(model)


def count_as_learning() -> None:
    event_counts().weight_updates += 1
