"""The ways in which a float pass is watched or bent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Site
from qdqlint.worker.compare.probes import tracked
from qdqlint.worker.compare.tensors import Batch, float_outputs, same_randomness


@dataclass(frozen=True)
class Noise:
    site: Site
    error: Tensor
    edge: GradientEdge


class NoiseTrace(PassHook):
    """Keeps each site's error in one batch, with the handle on its gradient."""

    def __init__(self) -> None:
        self.noises: list[Noise] = []

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        return self.keep(site, value, error_of(value, quantized)) if value.numel() else value

    def keep(self, site: Site, value: Tensor, error: Tensor) -> Tensor:
        alias, edge = tracked(value)
        self.noises.append(Noise(site, error, edge))
        return alias


@torch.no_grad()
def error_of(value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
    return quantized().float() - value.float()


class OutputTrace(PassHook):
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


class Visit(PassHook):
    """Shows each call to a function, and keeps nothing."""

    def __init__(self, visit: Callable[[Call], None]) -> None:
        self._visit = visit

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        self._visit(describe())
        return output


def float_pass(
    models: ModelPair, batch: Batch, seed: int, hook: PassHook, gradients: bool
) -> dict[str, Tensor]:
    with torch.set_grad_enabled(gradients), same_randomness(seed, batch):
        return float_outputs(models.run_float(batch, hook))


def trace_noise(models: ModelPair, batch: Batch, seed: int) -> tuple[NoiseTrace, dict[str, Tensor]]:
    trace = NoiseTrace()
    return trace, float_pass(models, batch, seed, trace, gradients=True)
