"""Two models that the caller hands over, however the second was made from the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.report import Layer, QParams, Run
from qdqlint.report.run import Flow
from qdqlint.worker.capture.constructions import Origin, origins_of
from qdqlint.worker.capture.conversion import Conversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.subject import Site, Weight
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.modules.subject import ModuleSubject, Pair, evaluating
from qdqlint.worker.flows.observers import dtype_name, with_scales
from qdqlint.worker.flows.pt2e import unfolding


def conversion_of(float_model: nn.Module, quantized_model: nn.Module, batches: Sequence[Batch]) -> Conversion:
    if isinstance(quantized_model, fx.GraphModule) and unfolding.is_converted(quantized_model):
        return dataclasses.replace(
            unfolding.conversion_of(float_model, quantized_model, batches[0]), given=batches
        )

    pairs = _pairs(float_model, quantized_model, batches[0])
    flow: Flow = "fx" if isinstance(quantized_model, fx.GraphModule) else "eager"
    if any(type(each).__module__.startswith("torchao") for each in quantized_model.parameters()):
        flow = "torchao"
    unpaired = "No module differs from its namesake in the float model, so only the outputs are compared."
    run = Run(
        flow,
        user_location(),
        model=type(float_model).__name__,
        layers=tuple(pair.layer for pair in pairs),
        modules=tuple(name for name, _ in float_model.named_modules() if name),
        notes=() if any(pair.alone for pair in pairs) else (unpaired,),
    )
    subject = ModuleSubject(float_model, quantized_model, pairs)
    return Conversion(run, subject, quantized_model, lambda: (float_model, quantized_model), given=batches)


def _pairs(float_model: nn.Module, quantized_model: nn.Module, example: Batch) -> list[Pair]:
    counterparts = dict(quantized_model.named_modules(remove_duplicate=False))
    origins, grids = origins_of(float_model), _input_grids(quantized_model, example)
    modules = list(float_model.named_modules())
    pairs: list[Pair] = []
    for position, (name, module) in enumerate(modules):
        counterpart = counterparts.get(name)
        if counterpart is None or any(module.children()) or isinstance(counterpart, nn.Identity):
            continue
        has_matrix = any(each.dim() > 1 for each in module.parameters())
        if has_matrix or (any(True for _ in module.parameters()) and _differs(module, counterpart)):
            fused = _fused_into(counterpart, modules[position + 1 : position + 3], counterparts)
            pairs.append(
                _pair(len(pairs), name, [module, *fused], counterpart, origins[name], grids.get(counterpart))
            )
    return pairs


def _differs(module: nn.Module, counterpart: nn.Module) -> bool:
    if type(module) is not type(counterpart) or counterpart._forward_hooks or counterpart._forward_pre_hooks:
        return True
    twins = zip(module.parameters(), counterpart.parameters(), strict=False)
    return "forward" in vars(counterpart) or any(
        type(a) is not type(b) or not _is_equal(a, b) for a, b in twins
    )


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b.to(a.device))


def _fused_into(
    counterpart: nn.Module, following: Sequence[tuple[str, nn.Module]], counterparts: dict[str, nn.Module]
) -> list[nn.Module]:
    """Fusion leaves nothing, or an identity, where the norm and the activation were."""
    fused = []
    for name, module in following:
        is_gone = isinstance(counterparts.get(name, nn.Identity()), nn.Identity)
        is_relu = isinstance(module, nn.ReLU) and "ReLU" in type(counterpart).__name__
        if not (is_relu or (is_gone and isinstance(module, nn.modules.batchnorm._BatchNorm))):
            break
        fused.append(module)
    return fused


def _pair(
    index: int, name: str, modules: list[nn.Module], counterpart: nn.Module, origin: Origin, grid: Any
) -> Pair:
    module, *fused = modules
    value = getattr(module, "weight", None)
    layer = Layer(
        name or type(module).__name__,
        type(module).__name__.lower(),
        quantized=_differs(module, counterpart),
        module=name,
        fused=tuple("relu" if isinstance(each, nn.ReLU) else "batch_norm" for each in fused),
        definition=origin.definition,
        library_definition=origin.library,
        weight_bytes=sum(
            each.numel() * each.element_size() for each in module.parameters() if each.dim() > 1
        ),
    )
    if not layer.quantized:
        return Pair(layer, module, counterpart)
    if fused:
        # The float ops that became one kernel are separate calls, so only the group's end can be compared.
        layer = dataclasses.replace(layer, obstacle="opaque")
        return Pair(layer, fused[-1], counterpart)
    alone = partial(_run_alone, counterpart, grid)
    stored = _stored_weight(counterpart)
    if not isinstance(value, Tensor) or stored is None or stored[0].shape != value.shape:
        return Pair(layer, module, counterpart, alone, whole=Site(index, "output", QParams("custom")))
    site = Site(index, "weight", stored[1], channel_dim=0)
    size = layer.weight_bytes if stored[1].dtype == "custom" else stored_bytes(value, stored[1], 0)
    layer = dataclasses.replace(layer, weight_qparams=stored[1], weight_bytes=size)
    return Pair(layer, module, counterpart, alone, Weight(site, value.detach, lambda: stored[0]), whole=site)


def _stored_weight(module: nn.Module) -> tuple[Tensor, QParams] | None:
    weight = getattr(module, "weight", None)
    weight = weight() if callable(weight) else weight
    if not isinstance(weight, Tensor):
        return None
    if weight.is_quantized:
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return weight.dequantize(), with_scales(
                QParams(dtype_name(weight.dtype)), weight.q_scale(), weight.q_zero_point()
            )
        qparams = QParams(dtype_name(weight.dtype), "per-channel")
        return weight.dequantize(), with_scales(
            qparams, weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        )
    if type(weight) not in (Tensor, nn.Parameter):
        return weight.dequantize().detach(), QParams("custom", "per-channel")
    if not weight.is_floating_point():
        return None
    # A weight that was rounded in place has few distinct values in all only if it has a single scale.
    is_per_tensor = len(weight.detach().float().unique()) <= 256
    return weight.detach(), QParams("custom", "per-tensor" if is_per_tensor else "per-channel")


def _input_grids(model: nn.Module, example: Batch) -> dict[nn.Module, tuple[float, int, torch.dtype]]:
    """How the input of each module with a quantized kernel is quantized, which only a run can tell."""
    grids = {}

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_quantized:
            grids[module] = args[0].q_scale(), args[0].q_zero_point(), args[0].dtype

    handles = [module.register_forward_pre_hook(note) for module in model.modules()]
    try:
        with evaluating(model):
            batch = example.cloned()
            model(*batch.args, **batch.kwargs)
    finally:
        for handle in handles:
            handle.remove()
    return grids


def _run_alone(module: nn.Module, grid: tuple[float, int, torch.dtype] | None, arguments: Batch) -> Any:
    args = (
        (torch.quantize_per_tensor(arguments.args[0], *grid), *arguments.args[1:]) if grid else arguments.args
    )
    return module(*args, **arguments.kwargs)
