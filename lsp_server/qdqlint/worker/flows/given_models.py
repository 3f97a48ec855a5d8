"""Two models that the caller hands over, however the second was made from the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from qdqlint.report import QParams
from qdqlint.worker.capture.constructions import origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.eager import kernels
from qdqlint.worker.flows.eager.copies import quantized_copy
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder
from qdqlint.worker.flows.eager.pairing import EagerPair
from qdqlint.worker.flows.eager.refolding import refolded
from qdqlint.worker.flows.in_place.layers import ModuleReader, Quantization, pair_layers
from qdqlint.worker.flows.in_place.pair import ModuleTreePair
from qdqlint.worker.flows.pt2e import unfolding
from qdqlint.worker.flows.torchao import tensors

_UNPAIRED = "No module differs from its namesake in the float model, so only the outputs are compared."
_REFERENCE = "A reference model rounds activations between its modules; no layer is charged with that error."


def conversion_of(
    float_model: nn.Module, quantized_model: nn.Module, batches: Sequence[Batch]
) -> CapturedConversion:
    if isinstance(quantized_model, fx.GraphModule) and unfolding.is_converted(quantized_model):
        captured = unfolding.conversion_of(float_model, quantized_model, batches[0])
        return replace(captured, given=batches)

    models = _paired(float_model, quantized_model, batches[0])
    flow = "fx" if isinstance(quantized_model, fx.GraphModule) else "eager"
    if any(map(_is_torchao, quantized_model.parameters())):
        flow = "torchao"
    notes = (_UNPAIRED,) * (not any(layer.quantized for layer in models.layers))
    notes += (_REFERENCE,) * any(map(kernels.is_reference, quantized_model.modules()))
    modules = tuple(name for name, _ in float_model.named_modules() if name)
    captured = models.captured(flow, quantized_model, origins_of(float_model), modules=modules, notes=notes)
    return replace(captured, given=batches)


def _namesakes(float_model: nn.Module, quantized_model: nn.Module) -> dict[str, nn.Module]:
    """The whole model may sit in a wrapper, as in a `QuantWrapper`, which puts a prefix on every name."""
    wanted = {name for name, _ in float_model.named_modules()}
    roots = (quantized_model, *quantized_model.children())
    trees = (dict(root.named_modules(remove_duplicate=False)) for root in roots)
    return max(trees, key=lambda tree: len(wanted.intersection(tree)))


def _paired(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> ModuleTreePair:
    if any(map(kernels.is_kernel, quantized_model.modules())):
        recorder = CallRecorder(quantized_copy(quantized_model), example)
        counterparts = _namesakes(float_model, recorder.model)
        reference, fusions = refolded(float_model, counterparts, example)
        return EagerPair(reference, counterparts, recorder, origins_of(float_model), fusions)

    # Any other model may be large, and so is only copied if it has to be refolded.
    counterparts, reference, fusions = _namesakes(float_model, quantized_model), float_model, {}
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name, nn.Identity())
        is_gone = isinstance(module, nn.modules.batchnorm._BatchNorm) and isinstance(counterpart, nn.Identity)
        if is_gone or (kernels.is_fused(counterpart) and not kernels.is_fused(module)):
            reference, fusions = refolded(float_model, counterparts, example)
            break
    pairs = pair_layers(_DifferenceReader(), reference, counterparts, origins_of(float_model), fusions)
    return ModuleTreePair(reference, quantized_model, pairs)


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
        stored = _stored_weight(counterpart, *matrices.values()) if len(matrices) == 1 else None
        if not (stored and stored.weight):
            return Quantization(is_complete=False)
        sizes = {key: stored_bytes(x, None, 0) for key, x in matrices.items() if not stored.weight.quant_max}
        return replace(stored, input=None, is_complete=False, weight_names=list(matrices), sizes=sizes)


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


def _stored_weight(counterpart: nn.Module, value: Tensor) -> Quantization | None:
    """None where the module holds bare integers, or rounds only as it runs."""
    weights = (getattr(each, "weight", None) for each in counterpart.modules())
    weight = next((each for each in weights if isinstance(each, Tensor) and each.shape == value.shape), None)
    if weight is None or _is_equal(value, weight):
        return None
    if _is_torchao(weight):
        return tensors.quantization_of(weight)
    if type(weight.data) is not Tensor or not weight.is_floating_point():
        return None
    return Quantization(_qparams_of(weight.detach()), lambda: weight.detach().to(value))


def _is_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao")


def _qparams_of(weight: Tensor) -> QParams:
    """Guesses from the values: one scale for all leaves few distinct ones, whole steps apart."""
    levels = weight.float().unique()
    gaps = levels.diff()
    if len(gaps) and len(levels) < weight.numel():
        steps = gaps / gaps.min()
        if steps.sum() < 2**12 and ((steps - steps.round()).abs() < 0.05).all():
            bits = int(steps.round().sum()).bit_length()
            return QParams(f"int{bits}", quant_min=-(1 << bits - 1), quant_max=max(1, (1 << bits - 1) - 1))
    return QParams("custom", "per-channel")
