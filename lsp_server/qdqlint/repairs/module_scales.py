"""Moves scales between the modules of a model after `quantize_`, and keeps its float function."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qdqlint.repairs.batches import Call
from qdqlint.repairs.module_tree import LayerCall, ModuleTree
from qdqlint.repairs.scale_paths import ScalePath, scale_paths

_MODULE_STRENGTHS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.8)
_SAMPLED_POSITIONS = 128
_INPUT_STEPS = 255


def equalize_modules(tree: ModuleTree, calls: list[Call]) -> None:
    """Gives a channel the same range in a layer and in those that read it (Nagel et al. 2019)."""

    def scale_of(path: ScalePath) -> Tensor:
        (writer,) = (tree.float_of(each) for each in path.sources if id(each) in tree.layers)
        return _bounded((writer.float().abs().amax(1) / _column_peaks(tree, path)).sqrt())

    paths = [each for each in scale_paths(tree, calls) if tree.layers.keys() & map(id, each.sources)]
    _move_scales(tree, paths, scale_of, calls[0])


@dataclass
class _ChannelUse:
    squares: Tensor
    peaks: Tensor
    sample: Tensor


def smooth_modules(tree: ModuleTree, calls: list[Call]) -> None:
    """Moves a part of each input channel's range into the weights (Xiao et al. 2022; Lin et al. 2023).

    That spares a quantized input its outliers, and gives the weights of large channels a finer grid.
    Each place takes the strength with the least estimated error from both, which may be none.
    """
    paths = scale_paths(tree, calls)
    uses: dict[int, _ChannelUse] = {}
    watched = {path.readers[0] for path in paths}

    def watch(call: LayerCall) -> None:
        if call.layer in watched and len(x := call.columns()[0]):
            kept = x[:: 1 + len(x) * len(calls) // _SAMPLED_POSITIONS]
            use = _ChannelUse(x.square().mean(0), x.abs().amax(0), kept.clone())
            if old := uses.get(id(call.layer)):
                sample = torch.cat([old.sample, use.sample])[: 2 * _SAMPLED_POSITIONS]
                use = _ChannelUse(old.squares + use.squares, old.peaks.maximum(use.peaks), sample)
            uses[id(call.layer)] = use

    for call in calls:
        tree.run(call, watch)

    def scale_of(path: ScalePath) -> Tensor:
        use, columns = uses[id(path.readers[0])], _column_peaks(tree, path)
        sizes = use.peaks if any(each.stored.quantizes_input for each in path.readers) else use.squares.sqrt()
        scales = [_bounded((sizes / columns) ** strength) for strength in _MODULE_STRENGTHS]
        return min(
            scales, key=lambda scale: _smoothed_error(tree, path, use.squares / len(calls), use.sample, scale)
        )

    _move_scales(tree, [path for path in paths if id(path.readers[0]) in uses], scale_of, calls[0])


def _smoothed_error(
    tree: ModuleTree, path: ScalePath, squares: Tensor, sample: Tensor, scale: Tensor
) -> float:
    """The readers' squared error for one position, were the errors of their channels independent."""
    input_noise = (2 * (sample / scale).abs().amax(1) / _INPUT_STEPS).square().mean() / 12
    total = 0.0
    for layer in path.readers:
        weight = tree.float_of(layer.weight).float() * scale
        squared = layer.stored.grid().spanning(weight).nearest(weight).sub_(weight).square_()
        total += float(squared.sum(0) @ (squares / scale.square()))
        if layer.stored.quantizes_input:
            total += float(input_noise * weight.square().sum())
    return total


def _column_peaks(tree: ModuleTree, path: ScalePath) -> Tensor:
    return torch.stack([tree.float_of(each.weight).abs().amax(0) for each in path.readers]).amax(0).float()


def _bounded(scale: Tensor) -> Tensor:
    """Centred on 1, which a dead channel gets. The bounds keep float16 from overflowing."""
    scale = scale.where((scale > 0) & scale.isfinite(), torch.nan)
    return (scale / scale.nanmedian()).nan_to_num(1.0).clamp(1 / 16, 256)


def _move_scales(
    tree: ModuleTree, paths: list[ScalePath], scale_of: Callable[[ScalePath], Tensor], call: Call
) -> None:
    """The model changes only after a batch has shown that its float function is kept."""
    if not paths:
        warnings.warn("No scale can move in this model without changing its float function.", stacklevel=4)
        return
    floats, expected = dict(tree.floats), tree.run(call)
    for path in paths:
        scale = scale_of(path)
        for layer in path.readers:
            old = tree.float_of(layer.weight)
            tree.floats[id(layer.weight)] = (old * scale).to(old.dtype)
        for source in path.sources:
            old = tree.float_of(source)
            tree.floats[id(source)] = (old / scale.view(-1, *[1] * (old.ndim - 1))).to(old.dtype)
    precision = max(torch.finfo(tree.float_of(path.readers[0].weight).dtype).eps for path in paths)
    if not _is_same_output(tree.run(call), expected, precision**0.5):
        tree.floats = floats
        warnings.warn("No scale was moved, since that changed the float model's output.", stacklevel=4)
        return
    plain = {}
    for key in [key for key, new in tree.floats.items() if new is not floats.get(key)]:
        if changed := tree.layers.get(key):
            matrix = tree.floats[key].float()
            changed.stored.write(matrix, changed.stored.grid().spanning(matrix))
        else:
            plain[key] = nn.Parameter(tree.floats.pop(key))
    for module in tree.model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) in plain:
                setattr(module, name, plain[id(old)].requires_grad_(old.requires_grad))


def _is_same_output(got: Any, expected: Any, tolerance: float) -> bool:
    def values(output: Any) -> list[Tensor]:
        leaves = tree_leaves([getattr(each, "__dict__", None) or each for each in tree_leaves(output)])
        return [each.float().nan_to_num(0, 0, 0) for each in leaves if isinstance(each, Tensor)]

    return all(
        new.shape == old.shape and new.dist(old) <= tolerance * old.norm()
        for new, old in zip(values(got), values(expected), strict=True)
    )
