"""A recurrent module of a traced graph, measured as a whole against its dynamic kernel.

The graph shows neither its weights nor the state that the kernel rounds at each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.compare.model_pair import Call, PassHook, Site, Weight
from qdqlint.worker.compare.nesting import with_replaced
from qdqlint.worker.compare.tensors import Batch, float_tensors, split_like
from qdqlint.worker.flows.in_place.layers import side_by_side
from qdqlint.worker.flows.native import kernels


@dataclass(frozen=True)
class RecurrentLayer:
    """`weight` has all matrices of the float `module` side by side."""

    module: nn.Module
    kernel: nn.Module
    weight: Weight

    @staticmethod
    def of(index: int, module: nn.Module, kernel: nn.Module) -> RecurrentLayer | None:
        """None unless the module is recurrent, and has become a dynamic kernel."""
        if not (isinstance(module, kernels.RECURRENT) and kernels.is_dynamic(kernel)):
            return None
        matrices = list(kernels.matrices(module).values())
        if not (stored := kernels.stored_weight(kernel, len(matrices))):
            return None
        site = Site(index, "weight", stored[1], None, 0)
        return RecurrentLayer(
            module, kernel, Weight(site, partial(side_by_side, matrices), lambda: stored[0])
        )

    def hooked(self, hook: PassHook, given: Batch, result: Any) -> Any:
        """Shows `hook` what the float module made of `given`, and gives what the pass goes on with."""
        arguments, site, outputs = given.cloned(), self.weight.site, float_tensors(result)

        @cache
        @torch.no_grad()
        def of_the_kernel() -> list[Tensor]:
            return float_tensors(self.kernel(*arguments.args, **arguments.kwargs))

        def alone(position: int = 0) -> Tensor:
            return of_the_kernel()[position]

        def describe() -> Call:
            inputs = tuple(each for each in arguments.args[:1] if isinstance(each, Tensor))
            return Call(site.layer, inputs, outputs[0].detach(), alone, partial(self._rerun, arguments))

        # A model may read the last state, and never the first output.
        noisy = [hook.noise(site, each, partial(alone, position)) for position, each in enumerate(outputs)]
        noisy[0] = hook.call(site.layer, noisy[0], describe)
        return with_replaced(result, outputs, (each.clone() for each in noisy))

    @torch.no_grad()
    def _rerun(self, arguments: Batch, inputs: Sequence[Tensor], weight: Tensor | None) -> Tensor:
        matrices = kernels.matrices(self.module)
        if weight is not None:
            matrices = split_like(weight, matrices)
        args = (*inputs, *arguments.args[len(inputs) :])
        return float_tensors(torch.func.functional_call(self.module, matrices, args, arguments.kwargs))[0]
