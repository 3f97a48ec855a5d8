"""Runs the float model once, with a hook that records what the pass computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from qdqlint.worker.compare.model_pair import ModelPair, PassHook, Site
from qdqlint.worker.compare.tensors import Batch, Outputs, same_randomness
from qdqlint.worker.compare.tokens import Tokens


@dataclass(frozen=True)
class Noise:
    """The rounding error of one site in one pass, with the handle on the gradient at that site."""

    site: Site
    error: Tensor
    edge: GradientEdge | None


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


def float_pass(models: ModelPair, batch: Batch, seed: int, hook: PassHook, gradients: bool) -> Outputs:
    with torch.set_grad_enabled(gradients), same_randomness(seed, batch):
        return Tokens(models.signature, batch).compared(models.run_float(batch, hook))


def tracked(value: Tensor) -> tuple[Tensor, GradientEdge | None]:
    """A stand-in for `value` with a gradient of its own, and the handle by which to ask for it."""
    if not torch.is_grad_enabled():  # The model may have turned them off.
        return value, None
    alias = value.view_as(value) if value.requires_grad else value.detach().requires_grad_().clone()
    return alias, get_gradient_edge(alias)
