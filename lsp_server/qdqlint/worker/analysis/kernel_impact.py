"""What faulty kernels do to the output. Impact comes from simulated rounding, which knows nothing of that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qdqlint.report import Conversion, Layer, WipedSlices
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.losses import Losses
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook
from qdqlint.worker.compare.outputs import WIPED_DB, OutputSums, positions_of
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass


def with_kernel_impact(
    conversion: Conversion, models: ModelPair, faulty: Sequence[int], batches: Sequence[Batch]
) -> list[Layer]:
    """Runs the float model once for each of the `faulty` layers, with the real kernel of that one."""
    layers, wiped = list(conversion.layers), conversion.output.wiped
    harms = {index: _harm_of(models, index, batches, wiped) for index in faulty}
    signal, is_exact = _planning_signal(layers), len(batches) == conversion.inputs.batches
    for index, harm in harms.items():
        planned = Losses(signal and signal * noise_ratio(harm.sqnr_db))
        layers[index] = replace(
            layers[index], alone_sqnr_db=harm.sqnr_db, alone_is_exact=is_exact, planning_losses=planned
        )
    for slices in wiped:
        least_db, worst = min((harm.in_slices_db[slices], index) for index, harm in harms.items())
        if least_db < WIPED_DB:
            layers = [replace(x, wipes=tuple(each for each in x.wipes if each != slices)) for x in layers]
            layers[worst] = replace(layers[worst], wipes=(*layers[worst].wipes, slices))
    noises = [0.0 if each.alone_sqnr_db is None else noise_ratio(each.alone_sqnr_db) for each in layers]
    total = sum(noises)
    return [
        layer if layer.impact is None else replace(layer, impact=noise / total)
        for layer, noise in zip(layers, noises, strict=True)
    ]


def _planning_signal(layers: Sequence[Layer]) -> float | None:
    """About the output's energy on the batches that plans are chosen on."""
    known = [(x.planning_losses.squared_error or 0.0, x.alone_sqnr_db) for x in layers]
    noise = sum(noise_ratio(decibels) for _, decibels in known if decibels is not None)
    return sum(loss for loss, _ in known) / noise if noise else None


@dataclass(frozen=True)
class _Harm:
    """The output's SQNR with one kernel, in all and in the slices that the whole model wipes out."""

    sqnr_db: float
    in_slices_db: dict[WipedSlices, float]


@torch.no_grad()
def _harm_of(models: ModelPair, layer: int, batches: Sequence[Batch], wiped: Sequence[WipedSlices]) -> _Harm:
    whole, parts = OutputSums(detailed=False), {each: ErrorSums() for each in wiped}
    for seed, batch in enumerate(batches):
        want, got = (float_pass(models, batch, seed, x, False) for x in (PassHook(), _OneKernel(layer)))
        whole.add(want, got)
        for slices, sums in parts.items():
            positions = positions_of(slices, want[slices.output])
            sums.add(want[slices.output][positions], got[slices.output][positions], may_hold_masks=False)
    in_slices_db = {slices: sqnr_db(sums.signal, sums.noise) for slices, sums in parts.items()}
    return _Harm(sqnr_db(whole.total.signal, whole.total.noise), in_slices_db)


@dataclass(frozen=True)
class _OneKernel(PassHook):
    """Puts the real kernel of one layer into the float model."""

    layer: int

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        return alone() if layer == self.layer and (alone := describe().alone) else output
