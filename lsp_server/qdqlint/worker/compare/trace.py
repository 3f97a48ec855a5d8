"""The ways in which a float pass is watched or bent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.worker.compare.probes import tracked
from qdqlint.worker.compare.subject import Call, Site, Subject, Tap
from qdqlint.worker.compare.tensors import Batch, float_outputs, same_randomness


@dataclass(frozen=True)
class Noise:
    site: Site
    value: Tensor
    error: Tensor
    edge: GradientEdge


class NoiseTrace(Tap):
    """Keeps one batch's calls, and each site's error with the handle on its gradient."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.noises: list[Noise] = []

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        if not value.numel():
            return value
        with torch.no_grad():
            error = quantized().float() - value.float()
        alias, edge = tracked(value)
        self.noises.append(Noise(site, value.detach(), error, edge))
        return alias

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        self.calls.append(describe())
        return output


class OutputTrace(Tap):
    """Keeps one batch's calls of some layers, with the handle on the gradient of each one's output."""

    def __init__(self, wanted: Callable[[int], bool]) -> None:
        self._wanted = wanted
        self.calls: list[Call] = []
        self.edges: list[GradientEdge] = []

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        if not self._wanted(layer):
            return output
        alias, edge = tracked(output)
        self.calls.append(describe())
        self.edges.append(edge)
        return alias


class Visit(Tap):
    """Shows each call to a function, and keeps nothing."""

    def __init__(self, visit: Callable[[Call], None]) -> None:
        self._visit = visit

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        self._visit(describe())
        return output


def float_pass(subject: Subject, batch: Batch, seed: int, tap: Tap, gradients: bool) -> dict[str, Tensor]:
    with torch.set_grad_enabled(gradients), same_randomness(seed, batch):
        return float_outputs(subject.run_float(batch, tap))


def trace_noise(subject: Subject, batch: Batch, seed: int) -> tuple[NoiseTrace, dict[str, Tensor]]:
    trace = NoiseTrace()
    return trace, float_pass(subject, batch, seed, trace, gradients=True)
