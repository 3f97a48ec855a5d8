"""Estimates what the measures would keep of a batch, and gives up those that do not fit."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from qdqlint.report.messages import Measure
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Site
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Tokens
from qdqlint.worker.compare.trace import float_pass, tracked
from qdqlint.worker.procfs import anonymous_bytes, number_in

_USABLE = 0.7
"""Of the free memory. The rest is for temporaries and fragmentation."""
_GROWTH = 1.25
"""A batch is estimated anew if it is this much larger than any before."""
_CANDIDATE_COPIES = 10
"""Probing the candidates keeps each layer's inputs, its output, and up to eight gradients of that."""
_NAMES: dict[Measure, str] = {"impact": "Impact", "propagated": "Propagated error"}


class MemoryBudget:
    """The measures that fit in memory. They only ever get fewer, so each one has seen every batch."""

    def __init__(self, wanted: Iterable[Measure], limit_mb: int | None = None) -> None:
        self.measures = set(wanted)
        self.notes: dict[Measure, str] = {}
        self._limit_mb = limit_mb
        self._estimated = -1
        self.candidates_fit = True
        self.outputs: Counter[int] = Counter()
        """The values that each layer computed for the last batch that was estimated."""
        self.has_logits = False
        """Whether that batch gave a language model's logits."""

    def admit(self, models: ModelPair, batch: Batch, seed: int, gradients: bool) -> None:
        """Before a batch is measured: gives up the measures that it would make too large."""
        size = sum(tensor.numel() for tensor in batch.values)
        if self.measures.isdisjoint(_NAMES) or size <= _GROWTH * self._estimated:
            return
        footprint = _Footprint()
        counting = torch.autograd.graph.saved_tensors_hooks(footprint.save, footprint.load)
        with counting if gradients else contextlib.nullcontext():
            outputs = float_pass(models, batch, seed, footprint, gradients)
        self.has_logits = Tokens(models.signature, batch).logits_among(outputs) is not None
        del outputs
        self._estimated, self.outputs = size, footprint.outputs
        if (free := free_bytes(footprint.device, self._limit_mb)) is None:
            return
        for_candidates = footprint.needs["impact"] + _CANDIDATE_COPIES * footprint.needs["propagated"]
        self.candidates_fit &= for_candidates <= _USABLE * free
        for measure in _NAMES:
            needed = sum(footprint.needs.get(each, 0) for each in self.measures)
            if measure in self.measures and needed > _USABLE * free:
                self.give_up(
                    measure,
                    f"it would take an estimated {needed >> 20:,} MB for one batch, "
                    f"and {int(_USABLE * free) >> 20:,} MB can be spared",
                )

    def give_up(self, measure: Measure, reason: str) -> None:
        self.measures.discard(measure)
        self.notes[measure] = f"{_NAMES[measure]} is not measured: {reason}. Smaller batches take less."

    def merge(self, other: MemoryBudget) -> None:
        self.measures &= other.measures
        self.candidates_fit &= other.candidates_fit
        self.notes = other.notes | self.notes


class _Footprint(PassHook):
    """A float pass that counts what the real one would keep, and keeps none of it."""

    def __init__(self) -> None:
        self.needs: dict[Measure, int] = {"impact": 0, "propagated": 0}
        self.device = torch.device("cpu")
        self.outputs: Counter[int] = Counter()

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        self.needs["impact"] += value.numel() * (4 + value.element_size())  # An error and a gradient.
        return tracked(value)[0] if torch.is_grad_enabled() and value.numel() else value

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        self.needs["propagated"] += output.numel() * output.element_size()
        self.device = output.device
        self.outputs[layer] += output.numel()
        return output

    def save(self, tensor: Tensor) -> None:
        if tensor.grad_fn:  # A weight exists anyway.
            self.needs["impact"] += tensor.numel() * tensor.element_size()

    def load(self, _: None) -> Tensor:
        raise RuntimeError("the model takes gradients itself")


def free_bytes(device: torch.device, limit_mb: int | None) -> int | None:
    """None where the system does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    bounds = []
    if (available_kb := number_in("/proc/meminfo", rb"MemAvailable:\s*(\d+)")) is not None:
        bounds.append(available_kb << 10)
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    if container := number_in("/sys/fs/cgroup/memory.max", rb"(\d+)"):
        bounds.append(container - (number_in("/sys/fs/cgroup/memory.stat", rb"\banon (\d+)") or 0))
    if limit_mb:
        bounds.append((limit_mb << 20) - anonymous_bytes())
    return max(0, min(bounds)) if bounds else None
