"""Runs the float model once, with a hook that records what the pass computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from qdqlint.worker.compare.autocast import autocast_off
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Site
from qdqlint.worker.compare.tensors import Batch, Outputs, as_called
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
    hook = hook if type(hook) is PassHook else _OutsideAutocast(hook)
    with torch.set_grad_enabled(gradients), as_called(seed, batch):
        return Tokens(models.signature, batch).compared(models.run_float(batch, hook))


@dataclass(frozen=True)
class _OutsideAutocast(PassHook):
    """`hook` computes without autocast. A layer that it runs, even after the pass, has the layer's own."""

    hook: PassHook

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        with autocast_off() as autocast:
            return self.hook.noise(site, value, autocast.around(quantized))

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        def described() -> Call:
            call = describe()
            alone, rerun, kernel = call.alone, call.rerun, call.kernel
            return replace(
                call,
                alone=alone and autocast.around(alone),
                rerun=rerun and autocast.around(rerun),
                kernel=kernel and autocast.around(kernel),
            )

        with autocast_off() as autocast:
            return self.hook.call(layer, output, described if autocast else describe)


def tracked(value: Tensor) -> tuple[Tensor, GradientEdge | None]:
    """A stand-in for `value` with a gradient of its own, and the handle by which to ask for it."""
    if not torch.is_grad_enabled():  # The model may have turned them off.
        return value, None
    alias = value.view_as(value) if value.requires_grad else value.detach().requires_grad_().clone()
    return alias, get_gradient_edge(alias)
