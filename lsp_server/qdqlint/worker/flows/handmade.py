"""Two models that the caller hands over, however the second was made from the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.report import Conversion, Layer, QParams
from qdqlint.report.conversion import Flow
from qdqlint.worker.capture.constructions import Origin, origins_of, tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import ModelPair, Site, Weight
from qdqlint.worker.compare.statistics import energy
from qdqlint.worker.compare.tensors import Batch, float_outputs, same_randomness
from qdqlint.worker.flows.eager import kernels, twins
from qdqlint.worker.flows.eager.pairing import SurveyedPair, pair_up
from qdqlint.worker.flows.eager.refolding import refold
from qdqlint.worker.flows.eager.survey import Survey
from qdqlint.worker.flows.modules.pair import ModuleTreePair, Pair, evaluating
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

    models: ModelPair
    if any(map(kernels.is_kernel, quantized_model.modules())):
        models = _with_kernels(float_model, quantized_model, batches[0])
    else:
        models = _made_by_hand(float_model, quantized_model, batches[0])
    flow: Flow = "fx" if isinstance(quantized_model, fx.GraphModule) else "eager"
    if any(map(_is_torchao, quantized_model.parameters())):
        flow = "torchao"
    notes = [_UNPAIRED] * (not any(layer.quantized for layer in models.layers))
    notes += [_REFERENCE] * any(map(kernels.is_reference, quantized_model.modules()))
    run = Conversion(
        flow,
        user_location(),
        model=type(float_model).__name__,
        layers=tuple(models.layers),
        modules=tuple(name for name, _ in float_model.named_modules() if name),
        tree=tree_of(origins_of(float_model)),
        notes=tuple(notes),
    )
    return CapturedConversion(
        run, models, quantized_model, lambda: (float_model, quantized_model), given=batches
    )


def _namesakes(float_model: nn.Module, quantized_model: nn.Module) -> dict[str, nn.Module]:
    """The whole model may sit in a wrapper, as in a `QuantWrapper`, which puts a prefix on every name."""
    wanted = {name for name, _ in float_model.named_modules()}
    roots = (quantized_model, *quantized_model.children())
    trees = (dict(root.named_modules(remove_duplicate=False)) for root in roots)
    return max(trees, key=lambda tree: len(wanted.intersection(tree)))


def _with_kernels(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> ModelPair:
    twin = twins.quantized_twin(quantized_model)
    counterparts, survey = _namesakes(float_model, twin), Survey(twin)
    survey.add(example)
    reference, fusions = _refolded(float_model, counterparts, example)
    pairs = pair_up(reference, counterparts, survey, origins_of(float_model), fusions)
    return SurveyedPair(reference, twin, pairs, survey)


def _made_by_hand(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> ModelPair:
    """Copies no model unless it has to, since these may be large."""
    counterparts, reference = _namesakes(float_model, quantized_model), float_model
    fusions: _Fusions = {}
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name, nn.Identity())
        is_gone = isinstance(module, nn.modules.batchnorm._BatchNorm) and isinstance(counterpart, nn.Identity)
        if is_gone or (kernels.is_fused(counterpart) and not kernels.is_fused(module)):
            reference, fusions = _refolded(float_model, counterparts, example)
            break
    pairs = [
        dataclasses.replace(
            pair, layer=dataclasses.replace(pair.layer, fused=fusions.get(pair.layer.module, ()))
        )
        for pair in _pairs(reference, counterparts, origins_of(float_model))
    ]
    return ModuleTreePair(reference, quantized_model, pairs)


def _refolded(
    float_model: nn.Module, counterparts: Mapping[str, nn.Module], example: Batch
) -> tuple[nn.Module, _Fusions]:
    reference = twins.float_twin(float_model)
    fusions = refold(reference, counterparts, example)
    if fusions and not _agree(float_model, reference, example):
        raise ValueError(
            "the quantized model has fused modules that do not follow each other in the float model, or "
            f"whose results are read in between; check the groups of {', '.join(fusions)}"
        )
    return reference, fusions


def _agree(model: nn.Module, refolded: nn.Module, example: Batch) -> bool:
    def outputs(module: nn.Module) -> Iterator[Tensor]:
        batch = example.cloned()
        with evaluating(module), same_randomness(0, batch):
            found = float_outputs(module(*batch.args, **batch.kwargs))
        return (each.float().nan_to_num(0, 0, 0) for each in found.values())

    both = zip(outputs(model), outputs(refolded), strict=True)
    return all(a.shape != b.shape or energy(a - b) <= _SAME_FUNCTION * energy(a) for a, b in both)


def _pairs(
    float_model: nn.Module, counterparts: Mapping[str, nn.Module], origins: Mapping[str, Origin]
) -> Iterator[Pair]:
    count = 0
    inside: tuple[str, ...] = ()
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name)
        is_whole = isinstance(module, nn.MultiheadAttention) or kernels.is_fused(module)
        is_leaf = is_whole or not any(True for _ in module.children())
        if counterpart is None or not is_leaf or name.startswith(inside):
            continue
        if kernels.matrices(module) or _differs(module, counterpart):
            yield _pair(count, name, module, counterpart, origins[name])
            count, inside = count + 1, (*inside, f"{name}.")


def _differs(module: nn.Module, counterpart: nn.Module) -> bool:
    def hooks(each: nn.Module) -> tuple[int, int, bool]:
        return len(each._forward_pre_hooks), len(each._forward_hooks), "forward" in vars(each)

    if isinstance(counterpart, nn.Identity):
        return False  # It was folded into another layer, or does nothing in either model.
    is_alike = type(module) is type(counterpart) or (
        kernels.is_fused(module) and kernels.is_fused(counterpart)
    )
    if not is_alike or hooks(module) != hooks(counterpart):
        return True
    return not all(map(_is_equal, module.parameters(), counterpart.parameters()))


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if type(a.data) is not type(b.data) or type(a.data) is not Tensor:
        return a is b
    return a.dtype == b.dtype and torch.equal(a, b.to(a.device))


def _pair(index: int, name: str, module: nn.Module, counterpart: nn.Module, origin: Origin) -> Pair:
    matrices = kernels.matrices(module)
    layer = Layer(
        name or type(module).__name__,
        type(kernels.head_of(module)).__name__.lower(),
        quantized=_differs(module, counterpart),
        module=name,
        definition=origin.definition,
        library_definition=origin.library,
        weight_bytes=sum(stored_bytes(each, None, 0) for each in matrices.values()),
    )
    if not layer.quantized:
        return Pair(layer, module, counterpart)
    alone, value = partial(_call, counterpart), next(iter(matrices.values())) if len(matrices) == 1 else None
    stored = None if value is None else _stored_weight(counterpart, value)
    if value is None or stored is None:
        return Pair(layer, module, counterpart, alone, whole=Site(index, "output", QParams("custom")))
    dequantized, qparams = stored
    site = Site(index, "weight", qparams, channel_dim=0)
    size = stored_bytes(value, qparams, 0) if qparams.quant_max else layer.weight_bytes
    layer = dataclasses.replace(layer, weight_qparams=qparams, weight_bytes=size)
    return Pair(layer, module, counterpart, alone, Weight(site, lambda: value, dequantized), whole=site)


def _call(module: nn.Module, arguments: Batch) -> Any:
    return module(*arguments.args, **arguments.kwargs)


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
    return lambda: weight.detach().to(value), _grid_of(weight.detach())


def _is_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao")


def _grid_of(weight: Tensor) -> QParams:
    """Read from the values alone: one scale for all of them leaves a few, a whole number of steps apart."""
    levels = weight.float().unique()
    gaps = levels.diff()
    if len(gaps) and len(levels) < weight.numel():
        steps = gaps / gaps.min()
        if steps.sum() < 2**12 and ((steps - steps.round()).abs() < 0.05).all():
            bits = int(steps.round().sum()).bit_length()
            return QParams(f"int{bits}", quant_min=-(1 << bits - 1), quant_max=max(1, (1 << bits - 1) - 1))
    return QParams("custom", "per-channel")
