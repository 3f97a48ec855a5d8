"""What only a run of the quantized model tells: on which grid each module's tensors lie."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qdqlint.report import Location, QParams
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.shield import UserCodeError
from qdqlint.worker.capture.usercode import is_user_file, location_of, stack
from qdqlint.worker.compare.fake_quant import fake_quantize
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, same_randomness
from qdqlint.worker.flows.eager.kernels import takes_quantized
from qdqlint.worker.flows.eager.mistakes import explain
from qdqlint.worker.flows.observers import dtype_name, with_scales


class Grid(NamedTuple):
    scale: float
    zero_point: int
    dtype: torch.dtype

    @staticmethod
    def of(value: Any) -> Grid | None:
        if isinstance(value, Tensor) and value.is_quantized and value.qscheme() == torch.per_tensor_affine:
            return Grid(value.q_scale(), value.q_zero_point(), value.dtype)
        return None

    @property
    def qparams(self) -> QParams:
        """Kernels use the whole range of the dtype, even where the observer was given less."""
        bounds = torch.iinfo(self.dtype)
        unscaled = QParams(dtype_name(self.dtype), quant_min=bounds.min, quant_max=bounds.max)
        return with_scales(unscaled, self.scale, self.zero_point)

    def round(self, value: Tensor) -> Tensor:
        bounds = torch.iinfo(self.dtype)
        return fake_quantize(value, self.scale, self.zero_point, bounds.min, bounds.max)


Grids = tuple[Grid | None, ...]
"""One for each positional argument."""


@dataclass
class Sighting:
    inputs: dict[Grids, None] = field(default_factory=dict)
    output: Grid | None = None
    method: str | None = None
    calls: dict[Location, None] = field(default_factory=dict)


class Survey:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tried: set[bytes] = set()
        self.sightings: dict[nn.Module, Sighting] = {}

    def add(self, batch: Batch) -> None:
        if (key := content_key(batch)) in self._tried:
            return
        with contextlib.ExitStack() as hooks, torch.no_grad(), same_randomness(0, batch):
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(self._note, with_kwargs=True))
            batch = batch.beside(self._model.parameters()).cloned()
            try:
                self._model(*batch.args, **batch.kwargs)
            except Exception as error:
                reason = explain(error) or f"{type(error).__name__}: {error}".partition("\n")[0]
                raise UserCodeError(f"The converted model cannot run: {reason}") from error
        self._tried.add(key)

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        sighting = self.sightings.setdefault(module, Sighting(output=Grid.of(output)))
        sighting.inputs[tuple(map(Grid.of, (*args, *kwargs.values())))] = None
        sighting.method = sighting.method or kwargs.get("method")
        frames = takewhile(lambda frame: frame.f_code is not Survey.add.__code__, stack(sys._getframe()))
        if caller := next((frame for frame in frames if is_user_file(frame.f_code.co_filename)), None):
            sighting.calls[location_of(caller)] = None

    def run_alone(self, module: nn.Module, arguments: Batch) -> Any:
        """The real kernel, on float arguments that are quantized as the module gets them."""
        values = (*arguments.args, *arguments.kwargs.values())

        def misfit(grids: Grids) -> float:
            return sum(energy(grid.round(x) - x) for grid, x in zip(grids, values, strict=True) if grid)

        sighting = self.sightings.get(module)
        known = [grids for grids in (sighting.inputs if sighting else ()) if len(grids) == len(values)]
        if not known:  # The quantized model took another branch here.
            known = [tuple(_own_grid(x) if takes_quantized(module) else None for x in values)]
        # A module that is called in several places gets another grid in each.
        grids = known[0] if len(known) == 1 else min(known, key=misfit)
        given = [
            torch.quantize_per_tensor(x, *grid) if grid and not x.is_quantized else x
            for grid, x in zip(grids, values, strict=True)
        ]
        count = len(arguments.args)
        return module(*given[:count], **dict(zip(arguments.kwargs, given[count:], strict=True)))


def _own_grid(value: Any) -> Grid | None:
    if isinstance(value, Tensor) and value.is_floating_point():
        return Grid(*torch._choose_qparams_per_tensor(value), torch.quint8)
    return None
