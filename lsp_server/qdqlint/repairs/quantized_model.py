"""Repairs a model after torchao's `quantize_`."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.repairs.batches import Call, as_calls
from qdqlint.repairs.layer_fit import LayerFit, LayerRepair, Moments
from qdqlint.repairs.module_tree import LayerCall, ModuleTree, TreeLayer, undisturbed
from qdqlint.repairs.paused_pass import PausedPass
from qdqlint.repairs.stored_weight import channels_last_matrix

_MOST_DRIFT = 0.7
"""Inputs that differ by more than this part of their norm are not the same tokens, as after a router."""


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
    with torch.no_grad(), undisturbed(model):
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

    def repair(layer: TreeLayer, moments: Moments, bias: Tensor | None) -> None:
        del pending[layer]
        if not moments.count or not (moments.xx.sum() + moments.yx.sum()).isfinite():
            tree.left[layer.name] = "their input is empty or not finite"
            return
        own = bias.float() if bias is not None and bias is getattr(layer.module, "bias", None) else None
        fit = LayerFit(channels_last_matrix(tree.float_of(layer.weight)), own, layer.stored.grid(), moments)
        for step in repairs:
            step(fit)
        layer.stored.write(fit.weight, fit.grid)
        if bias is not None and fit.bias is not None and fit.bias is not own:
            tree.biases[layer] = fit.bias.to(bias.dtype)

    for each in _reused_layers(tree, calls):
        repair(*each)
    with contextlib.ExitStack() as stack:
        pairs = [[PausedPass(tree, call, pending, as_float) for as_float in (False, True)] for call in calls]
        passes = [stack.enter_context(contextlib.closing(each)) for pair in pairs for each in pair]
        behind = passes
        while pending:
            for paused in behind:
                paused.advance()
            reached = [paused.waiting.layer for paused in passes if paused.waiting]
            if not reached:
                break
            # Passes that have taken different branches meet again in the order of the modules.
            layer = min(reached, key=pending.__getitem__)
            behind = [paused for paused in passes if paused.call_of(layer)]
            inputs = [(quantized.call_of(layer), original.call_of(layer)) for quantized, original in pairs]
            repair(layer, *_tree_moments(tree, [(x or y, y) for x, y in inputs if x or y]))  # type: ignore[misc]
    for layer, bias in tree.biases.items():
        layer.module.bias = nn.Parameter(bias, bool(layer.module.bias.requires_grad))
    tree.left |= {layer.name: "no batch calls them as a linear layer or a convolution" for layer in pending}


def _reused_layers(tree: ModuleTree, calls: list[Call]) -> Iterator[tuple[TreeLayer, Moments, Tensor | None]]:
    """A layer that one pass calls twice feeds itself, so it is fitted to its inputs in the float model."""
    counts: Counter[TreeLayer] = Counter()
    tree.run(calls[0], lambda call: counts.update([call.layer]))
    found: dict[TreeLayer, tuple[Moments, Tensor | None]] = {}

    def gather(call: LayerCall) -> None:
        if counts[call.layer] > 1:
            moments, bias = _tree_moments(tree, [(call, None)])
            if call.layer in found:
                moments.add(found[call.layer][0])
            found[call.layer] = moments, bias

    if max(counts.values(), default=0) > 1:
        for call in calls:
            tree.run(call, gather)
    while found:
        layer, (moments, bias) = found.popitem()
        yield layer, moments, bias


def _tree_moments(
    tree: ModuleTree, calls: list[tuple[LayerCall, LayerCall | None]]
) -> tuple[Moments, Tensor | None]:
    """From calls of one layer, each with the same call in the float model. Also gives their bias."""
    weight = channels_last_matrix(tree.float_of(calls[0][0].layer.weight))

    def of(call: LayerCall, in_float: LayerCall | None) -> Moments:
        x = call.columns()
        original = in_float.columns() if in_float else x
        if original.shape != x.shape or original.dist(x) > _MOST_DRIFT * original.norm():
            original = x
        return Moments.of(x, original @ weight.unflatten(0, (len(x), -1)).mT)

    moments = of(*calls[0])
    for pair in calls[1:]:
        moments.add(of(*pair))
    return moments, calls[0][0].bias
