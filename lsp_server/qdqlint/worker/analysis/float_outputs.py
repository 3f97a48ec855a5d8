"""Keeps a large float model's outputs from run to run, since every trial would compute the same ones.

Nothing says that the float model is still the same. So what another analysis has kept counts only once a
pass of our own has given the same for one of its batches.
"""

from __future__ import annotations

import hashlib
import os
from functools import cached_property

import torch
from torch import Tensor

from qdqlint.worker import capture
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.kept_file import Entry, KeptFile
from qdqlint.worker.compare.model_pair import ModelPair, PassHook
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.samples import NO_ERROR
from qdqlint.worker.compare.tensors import Batch, Outputs, memory_of, torch_name
from qdqlint.worker.compare.trace import float_pass

_MOST_OUTPUTS = 64


class FloatOutputs:
    """Those of one pair's float model. Unless it `keeps` them, each comes from a pass."""

    def __init__(self, models: ModelPair, keeps: bool = False) -> None:
        self._models = models
        self._file = capture.state().part(KeptFile)
        self._keeps = keeps and self._file.is_open
        self._writer = os.urandom(8).hex()
        self._is_trusted: dict[str, bool] = {}
        """By writer."""

    def of(self, batch: Batch, seed: int) -> Outputs:
        entry = self._earlier.get(_key(batch)) if self._keeps else None
        writer = entry.label["writer"] if entry else ""
        if entry and self._is_trusted.get(writer):
            return self._load(entry)
        outputs = float_pass(self._models, batch, seed, PassHook(), gradients=False)
        if entry and writer not in self._is_trusted:
            self._is_trusted[writer] = _are_alike(outputs, self._load(entry))
        if not self._is_trusted.get(writer):
            self.approve(self.propose(batch, outputs))
        return outputs

    def propose(self, batch: Batch, outputs: Outputs) -> Entry | None:
        """For outputs that may yet turn out not to be those of the float model."""
        is_plain = all(map(_is_plain, outputs.values())) and 0 < len(outputs) <= _MOST_OUTPUTS
        if not (self._keeps and is_plain):
            return None
        dense = [each.contiguous() for each in outputs.values()]
        forms = [(name, x.shape, torch_name(x.dtype)) for name, x in outputs.items()]
        label = {"key": _key(batch), "writer": self._writer, "forms": forms}
        return self._file.append(label, list(map(memory_of, dense)))

    def approve(self, entry: Entry | None) -> None:
        if entry:
            self._file.approve(entry)

    @cached_property
    def _earlier(self) -> dict[str, Entry]:
        return {entry.label["key"]: entry for entry in self._file.approved()}

    def _load(self, entry: Entry) -> Outputs:
        outputs = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            for name, shape, dtype in entry.label["forms"]
        }
        self._file.read_into(entry, list(map(memory_of, outputs.values())))
        return outputs


def _key(batch: Batch) -> str:
    state = b"" if batch.random_state is None else bytes(batch.random_state.tolist())
    return hashlib.sha1(content_key(batch) + state, usedforsecurity=False).hexdigest()


def _is_plain(output: Tensor) -> bool:
    """An accelerator computes an output sooner than it could be read."""
    return type(output) is Tensor and output.is_cpu and output.numel() > 0


def _are_alike(own: Outputs, kept: Outputs) -> bool:
    sums = OutputSums(detailed=False)
    sums.add(own, kept)
    is_whole = list(own) == list(kept) and not sums.mismatched
    return is_whole and sums.total.noise < NO_ERROR * sums.total.signal
