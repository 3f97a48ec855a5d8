"""A closer look at the static layers that do harm: at their calls, their kernels and their norms."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from qdqlint.report import Conversion, Layer, QParams
from qdqlint.report.figures import sqnr_db
from qdqlint.report.layer import UnfusedNorm
from qdqlint.worker.analysis.kernel_impact import with_kernel_impact
from qdqlint.worker.compare.fake_quant import by_own_range
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook, Site, Weight
from qdqlint.worker.compare.saturation import kernels_saturate
from qdqlint.worker.compare.statistics import ErrorSums
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.trace import float_pass

_SUSPECT_DB = 30.0
_BATCHES = 2
_LEAST_NOISE = 1e-30
_BEYOND_ROUNDING = 2.0
"""A kernel is at fault if it makes this many times the error of the same integers in exact arithmetic."""
_FAR_BEYOND_ROUNDING = 4.0
_ROUNDING_STEPS = 2.0
_GARBLED_SHARE = 0.001


def with_layer_causes(
    conversion: Conversion, models: ModelPair, batches: Sequence[Batch]
) -> tuple[Layer, ...] | None:
    """The layers with what was found, or None if none does harm."""
    layers, has_kernels = list(conversion.layers), conversion.flow in ("eager", "fx")
    suspects = {index for index, layer in enumerate(layers) if _is_suspect(layer)}
    if not suspects or not (has_kernels or any(map(_is_norm, layers))):
        return None
    sample = [batches[index] for index in range(min(len(batches), _BATCHES))]
    hook = _CloserLook(models, suspects, has_kernels)
    for seed, batch in enumerate(sample):
        hook.begin_pass()
        float_pass(models, batch, seed, hook, gradients=False)

    faulty = [index for index in sorted(suspects) if hook.sums[index].excess > _BEYOND_ROUNDING]
    saturates = bool(faulty) and kernels_saturate()
    for index in suspects:
        sums = hook.sums[index]
        # A kernel has one output scale, whatever the observers of its calls chose.
        has_one_scale = len({site.qparams for site in sums.output_sites}) == 1 or index in faulty
        is_single = len(sums.output_sites) == 1
        is_saturated = saturates and index in faulty and sums.needs_eight_bits_to_fail and is_single
        is_wrong = is_single and sums.excess > _FAR_BEYOND_ROUNDING and not is_saturated
        layers[index] = dataclasses.replace(
            layers[index],
            call_peaks=tuple(sums.peaks.values()) if len(sums.peaks) > 1 and has_one_scale else (),
            unfused_norm=sums.unfused_norm(),
            unsaturated_sqnr_db=_decibels(sums.simulated) if is_saturated else None,
            simulated_sqnr_db=_decibels(sums.simulated) if is_wrong else None,
        )
        if is_saturated or is_wrong:
            layers[index] = _with_less_from_rounding(layers[index], sums.excess)
    if faulty and conversion.output.loss == "squared-error":
        layers = with_kernel_impact(
            dataclasses.replace(conversion, layers=tuple(layers)), models, faulty, sample
        )
    return tuple(layers)


def _with_less_from_rounding(layer: Layer, excess: float) -> Layer:
    """Where the kernel is at fault, rounding its tensors explains only a part of its error."""
    evidence = tuple(
        dataclasses.replace(x, local_share=x.local_share / excess, impact_share=x.impact_share / excess)
        for x in layer.evidence
    )
    return dataclasses.replace(layer, evidence=evidence)


def _is_suspect(layer: Layer) -> bool:
    figures = (each for each in (layer.local_sqnr_db, layer.alone_sqnr_db) if each is not None)
    return layer.output_qparams is not None and min(figures, default=_SUSPECT_DB) < _SUSPECT_DB


def _is_norm(layer: Layer) -> bool:
    return layer.op.replace("_", "").startswith("batchnorm")


def _rounded(weight: Weight) -> Tensor:
    """The stored weight, unless the kernel garbled it in packing."""
    value, stored, grid = weight.value(), weight.stored(), weight.site.qparams
    # Rounding and clipping both keep the sign of a value that is over one step.
    lost_sign = (value.abs() > (grid.scale or math.inf)) & (value * stored <= 0)
    return by_own_range(value, grid) if lost_sign.float().mean().item() > _GARBLED_SHARE else stored


def _in_seven_bits(x: Tensor, grid: QParams) -> Tensor | None:
    """With its integers over 127 mirrored to below that. None if it has none."""
    if not grid.scale or grid.zero_point is None:
        return None
    limit = (127.5 - grid.zero_point) * grid.scale
    return limit - (x - limit).abs() if x.max().item() > limit else None


def _decibels(sums: ErrorSums) -> float:
    return sqnr_db(sums.signal, sums.noise)


@dataclasses.dataclass
class _SuspectSums:
    """What the passes have shown of one layer."""

    peaks: dict[int, float] = dataclasses.field(default_factory=dict)
    """Of its output, by the number of the call within a pass."""
    output_sites: set[Site] = dataclasses.field(default_factory=set)
    kernel: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    simulated: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    steps_off_in_seven_bits: float | None = None
    """The kernel's RMS distance from exact arithmetic, where its input was made too small to saturate it."""
    norm: str | None = None
    through_norm: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    fused: ErrorSums = dataclasses.field(default_factory=ErrorSums)

    @property
    def excess(self) -> float:
        """The kernel's error over that of exact arithmetic."""
        return self.kernel.noise / max(self.simulated.noise, _LEAST_NOISE)

    @property
    def needs_eight_bits_to_fail(self) -> bool:
        return self.steps_off_in_seven_bits is not None and self.steps_off_in_seven_bits <= _ROUNDING_STEPS

    def unfused_norm(self) -> UnfusedNorm | None:
        return (
            UnfusedNorm(self.norm, _decibels(self.through_norm), _decibels(self.fused)) if self.norm else None
        )


class _CloserLook(PassHook):
    """Adds the calls of the suspects, and of the norms that read them, to `sums`."""

    def __init__(self, models: ModelPair, suspects: set[int], has_kernels: bool) -> None:
        self.sums: dict[int, _SuspectSums] = defaultdict(_SuspectSums)
        self._layers = models.layers
        self._suspects = suspects
        self._weights = {weight.site.layer: weight for weight in models.weights}
        self._has_kernels = has_kernels
        self._calls: Counter[int] = Counter()
        self._latest: Call | None = None
        """The last call of a suspect that a norm could be fused into."""

    def begin_pass(self) -> None:
        self._calls.clear()
        self._latest = None

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        if self._latest and _is_norm(self._layers[layer]):
            self._add_norm(self._latest, describe())
        if layer in self._suspects and output.numel():
            call, sums, number = describe(), self.sums[layer], self._calls[layer]
            self._calls[layer] += 1
            sums.peaks[number] = max(sums.peaks.get(number, 0.0), output.abs().max().item())
            sums.output_sites.update(filter(None, [call.output_site]))
            if layer in self._weights:
                self._latest = None if self._layers[layer].fused else call
            if self._has_kernels:
                self._add_kernel(call)
        return output

    def _add_kernel(self, call: Call) -> None:
        made, sums, weight = call.output_site, self.sums[call.layer], self._weights.get(call.layer)
        pairs = zip(call.input_sites, call.inputs, strict=False)
        inputs = [site.quantize(x) for site, x in pairs if site and site.quantize]
        if not (call.alone and call.rerun and made and made.quantize and 0 < len(inputs) == len(call.inputs)):
            return
        rounded = _rounded(weight) if weight else None
        simulated = made.quantize(call.rerun(inputs, rounded))
        sums.simulated.add(call.output, simulated, may_hold_masks=False)
        sums.kernel.add(call.output, call.alone(), may_hold_masks=False)
        given, step = call.input_sites[0], made.qparams.scale
        is_due = sums.steps_off_in_seven_bits is None and sums.excess > _BEYOND_ROUNDING
        if not (is_due and weight and given and step and call.kernel):
            return
        if (small := _in_seven_bits(inputs[0], given.qparams)) is not None:
            others = [small, *inputs[1:]]
            error = call.kernel(others) - made.quantize(call.rerun(others, rounded))
            sums.steps_off_in_seven_bits = error.square().mean().sqrt().item() / step

    def _add_norm(self, before: Call, norm: Call) -> None:
        site, sums = before.output_site, self.sums[before.layer]
        if not (
            site and site.quantize and norm.rerun and norm.inputs and norm.inputs[0].equal(before.output)
        ):
            return
        sums.norm = self._layers[norm.layer].fqn
        sums.through_norm.add(norm.output, norm.rerun([site.quantize(before.output), *norm.inputs[1:]], None))
        own = norm.output_site and norm.output_site.quantize
        sums.fused.add(norm.output, own(norm.output) if own else by_own_range(norm.output, site.qparams))
