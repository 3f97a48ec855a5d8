"""Repairs a model after torchao's `quantize_`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.batches import Call, as_calls
from qdqlint.repairs.layer_fit import LayerFit, LayerRepair
from qdqlint.repairs.layer_inputs import LayerInputs, inputs_of_reused_layers
from qdqlint.repairs.module_tree import ModuleTree, undisturbed
from qdqlint.repairs.paused_pass import PausedPass
from qdqlint.repairs.stored_weight import channels_last_matrix


def float_weights(model: nn.Module) -> dict[str, Tensor]:
    """Call it before `quantize_`. It keeps the float parameters alive, and copies none."""
    return {name: each.detach() for name, each in model.named_parameters(remove_duplicate=False)}


def repair_quantized(
    model: nn.Module,
    floats: Mapping[str, Tensor],
    batches: Iterable[Any],
    *,
    first: Sequence[Callable[[ModuleTree, list[Call]], None]] = (),
    each_layer: Sequence[LayerRepair] = (),
    rows: int | None = None,
) -> None:
    """Applies `first` to the model, and then `each_layer` to one layer after another.

    With `rows`, it fits to the first rows of each batch.
    """
    tree, calls = ModuleTree(model, floats), as_calls(batches, rows)
    with torch.inference_mode(False), torch.no_grad(), undisturbed(model):
        for step in first:
            step(tree, calls)
        if each_layer:
            _repair_tree_layers(tree, calls, each_layer)
    if tree.left:
        by_reason: dict[str, list[str]] = {}
        for name, reason in tree.left.items():
            by_reason.setdefault(reason, []).append(name)
        parts = (f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
        warnings.warn(f"These layers are not repaired: {'; '.join(parts)}.", stacklevel=2)


def _repair_tree_layers(tree: ModuleTree, calls: list[Call], repairs: Sequence[LayerRepair]) -> None:
    pending = {layer: place for place, layer in enumerate(tree.layers.values())}
    for inputs in inputs_of_reused_layers(tree, calls):
        _repair_tree_layer(tree, inputs, repairs)
        del pending[inputs.layer]
    with contextlib.ExitStack() as stack:

        def start(call: Call, as_float: bool) -> PausedPass:
            return stack.enter_context(contextlib.closing(PausedPass(tree, call, pending, as_float)))

        pairs = [(start(call, as_float=False), start(call, as_float=True)) for call in calls]
        behind = passes = [paused for pair in pairs for paused in pair]
        previous = None
        while pending:
            for paused in behind:
                paused.advance()
            reached = [paused.waiting.layer for paused in passes if paused.waiting]
            if not reached:
                break
            # Passes that have taken different branches meet again in the order of the modules.
            layer = min(reached, key=pending.__getitem__)
            behind = [paused for paused in passes if paused.call_of(layer)]
            found = [(quantized.call_of(layer), exact.call_of(layer)) for quantized, exact in pairs]
            previous = LayerInputs.of([(call, y) for x, y in found if (call := x or y)], previous)
            _repair_tree_layer(tree, previous, repairs)
            del pending[layer]
    for layer, bias in tree.biases.items():
        layer.module.bias = nn.Parameter(bias, bool(layer.module.bias.requires_grad))
    tree.left |= {layer.name: "no batch calls them as a linear layer or a convolution" for layer in pending}


def _repair_tree_layer(tree: ModuleTree, inputs: LayerInputs, repairs: Sequence[LayerRepair]) -> None:
    layer, bias = inputs.layer, inputs.bias
    weight = channels_last_matrix(tree.float_of(layer.weight))
    moments = inputs.moments_for(weight)
    if not moments.count or not (moments.xx.sum() + moments.yx.sum()).isfinite():
        tree.left[layer.name] = "their input is empty or not finite"
        return
    is_own = bias is getattr(layer.module, "bias", None)
    own = bias.float() if bias is not None and is_own else None
    fit = LayerFit(weight, own, layer.stored.grid(), moments)
    for step in repairs:
        step(fit)
    layer.stored.write(fit.weight, fit.grid)
    if bias is not None and fit.bias is not None and fit.bias is not own:
        tree.biases[layer] = fit.bias.to(bias.dtype)
    if weight.shape == layer.weight.shape and not layer.stored.quantizes_input:
        tree.dequantized = {layer: fit.grid.nearest(fit.weight).to(layer.weight.dtype)}
