"""Two models that the caller hands over, however the second was made from the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from qdqlint.report import QParams
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, float_outputs, same_randomness
from qdqlint.worker.flows.eager import kernels
from qdqlint.worker.flows.eager.copies import float_copy, quantized_copy
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder
from qdqlint.worker.flows.eager.pairing import EagerPair, pair_kernels
from qdqlint.worker.flows.eager.refolding import refold
from qdqlint.worker.flows.frozen import call_model
from qdqlint.worker.flows.in_place.layers import ModuleReader, Quantization, pair_layers
from qdqlint.worker.flows.in_place.pair import ModuleTreePair, evaluating
from qdqlint.worker.flows.pt2e import unfolding
from qdqlint.worker.flows.torchao import tensors

_UNPAIRED = "No module differs from its namesake in the float model, so only the outputs are compared."
_REFERENCE = "A reference model rounds activations between its modules; no layer is charged with that error."
_SAME_FUNCTION = 1e-6
"""The relative squared error that folding a norm may cause."""

_Fusions = dict[str, tuple[str, ...]]


def conversion_of(
    float_model: nn.Module, quantized_model: nn.Module, batches: Sequence[Batch]
) -> CapturedConversion:
    if isinstance(quantized_model, fx.GraphModule) and unfolding.is_converted(quantized_model):
        captured = unfolding.conversion_of(float_model, quantized_model, batches[0])
        return dataclasses.replace(captured, given=batches)

    has_kernels = any(map(kernels.is_kernel, quantized_model.modules()))
    models = (_with_kernels if has_kernels else _made_by_hand)(float_model, quantized_model, batches[0])
    flow = "fx" if isinstance(quantized_model, fx.GraphModule) else "eager"
    if any(map(_is_torchao, quantized_model.parameters())):
        flow = "torchao"
    notes = [_UNPAIRED] * (not any(layer.quantized for layer in models.layers))
    notes += [_REFERENCE] * any(map(kernels.is_reference, quantized_model.modules()))
    modules = tuple(name for name, _ in float_model.named_modules() if name)
    captured = models.captured(
        flow, quantized_model, origins_of(float_model), modules=modules, notes=tuple(notes)
    )
    return dataclasses.replace(captured, given=batches)


def _namesakes(float_model: nn.Module, quantized_model: nn.Module) -> dict[str, nn.Module]:
    """The whole model may sit in a wrapper, as in a `QuantWrapper`, which puts a prefix on every name."""
    wanted = {name for name, _ in float_model.named_modules()}
    roots = (quantized_model, *quantized_model.children())
    trees = (dict(root.named_modules(remove_duplicate=False)) for root in roots)
    return max(trees, key=lambda tree: len(wanted.intersection(tree)))


def _with_kernels(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> ModuleTreePair:
    quantized = quantized_copy(quantized_model)
    counterparts, recorder = _namesakes(float_model, quantized), CallRecorder(quantized)
    recorder.add(example)
    reference, fusions = _refolded(float_model, counterparts, example)
    pairs = pair_kernels(reference, counterparts, recorder, origins_of(float_model), fusions)
    return EagerPair(reference, quantized, pairs, recorder)


def _made_by_hand(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> ModuleTreePair:
    """Copies no model unless it has to, since these may be large."""
    counterparts, reference = _namesakes(float_model, quantized_model), float_model
    fusions: _Fusions = {}
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name, nn.Identity())
        is_gone = isinstance(module, nn.modules.batchnorm._BatchNorm) and isinstance(counterpart, nn.Identity)
        if is_gone or (kernels.is_fused(counterpart) and not kernels.is_fused(module)):
            reference, fusions = _refolded(float_model, counterparts, example)
            break
    pairs = pair_layers(_DifferenceReader(), reference, counterparts, origins_of(float_model), fusions)
    return ModuleTreePair(reference, quantized_model, pairs)


def _refolded(
    float_model: nn.Module, counterparts: Mapping[str, nn.Module], example: Batch
) -> tuple[nn.Module, _Fusions]:
    reference = float_copy(float_model)
    fusions = refold(reference, counterparts, example)
    if fusions and not _agree(float_model, reference, example):
        raise ValueError(
            "the quantized model has fused modules that do not follow each other in the float model, or "
            f"whose results are read in between; check the groups of {', '.join(fusions)}"
        )
    return reference, fusions


def _agree(model: nn.Module, refolded: nn.Module, example: Batch) -> bool:
    def outputs(module: nn.Module) -> Iterator[Tensor]:
        with evaluating(module), same_randomness(0, example):
            found = float_outputs(call_model(module, example))
        return (each.float().nan_to_num(0, 0, 0) for each in found.values())

    both = zip(outputs(model), outputs(refolded), strict=True)
    return all(a.shape != b.shape or energy(a - b) <= _SAME_FUNCTION * energy(a) for a, b in both)


class _DifferenceReader(ModuleReader):
    """Takes a module for quantized if it differs from its namesake. What it does to its input is unknown."""

    includes_children = True
    counts_tied_weights_once = False
    weights = staticmethod(kernels.matrices)

    def is_leaf(self, reference: nn.Module) -> bool:
        return kernels.is_fused(reference) or super().is_leaf(reference)

    def op(self, reference: nn.Module) -> str:
        return type(kernels.head_of(reference)).__name__.lower()

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        if not (self.is_leaf(reference) and _differs(reference, counterpart)):
            return None
        matrices = kernels.matrices(reference)
        if len(matrices) != 1 or not (stored := _stored_weight(counterpart, *matrices.values())):
            return Quantization(is_complete=False)
        dequantized, qparams = stored
        sizes = {
            name: stored_bytes(each, None, 0) for name, each in matrices.items() if not qparams.quant_max
        }
        return Quantization(qparams, dequantized, is_complete=False, weight_names=list(matrices), sizes=sizes)


def _differs(module: nn.Module, counterpart: nn.Module) -> bool:
    def hooks(each: nn.Module) -> tuple[int, int, bool]:
        return len(each._forward_pre_hooks), len(each._forward_hooks), "forward" in vars(each)

    if isinstance(counterpart, nn.Identity):
        return False  # It was folded into another layer, or does nothing in either model.
    is_alike = type(module) is type(counterpart) or all(map(kernels.is_fused, (module, counterpart)))
    if not is_alike or hooks(module) != hooks(counterpart):
        return True
    return not all(map(_is_equal, module.parameters(), counterpart.parameters()))


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if type(a.data) is not type(b.data) or type(a.data) is not Tensor:
        return a is b
    return a.dtype == b.dtype and torch.equal(a, b.to(a.device))


def _stored_weight(counterpart: nn.Module, value: Tensor) -> tuple[Callable[[], Tensor], QParams] | None:
    """Dequantized on demand. None where the module holds bare integers, or rounds only as it runs."""
    weights = (getattr(each, "weight", None) for each in counterpart.modules())
    weight = next((each for each in weights if isinstance(each, Tensor) and each.shape == value.shape), None)
    if weight is None or _is_equal(value, weight):
        return None
    if _is_torchao(weight):
        return lambda: tensors.dequantized(weight).detach(), tensors.weight_qparams(weight)
    if type(weight.data) is not Tensor or not weight.is_floating_point():
        return None
    return lambda: weight.detach().to(value), _qparams_of(weight.detach())


def _is_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao")


def _qparams_of(weight: Tensor) -> QParams:
    """Read from the values alone: one scale for all of them leaves a few, a whole number of steps apart."""
    levels = weight.float().unique()
    gaps = levels.diff()
    if len(gaps) and len(levels) < weight.numel():
        steps = gaps / gaps.min()
        if steps.sum() < 2**12 and ((steps - steps.round()).abs() < 0.05).all():
            bits = int(steps.round().sum()).bit_length()
            return QParams(f"int{bits}", quant_min=-(1 << bits - 1), quant_max=max(1, (1 << bits - 1) - 1))
    return QParams("custom", "per-channel")
