"""Moves activation outliers into the weights (Xiao et al. 2022; Lin et al. 2023)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.repairs.batches import Call, as_calls
from qdqlint.repairs.channel_paths import ChannelPath, channel_paths
from qdqlint.repairs.graph_layers import GraphLayer, attribute_at, observer_at, replace_attribute
from qdqlint.repairs.graph_walk import GraphWalk, graph_of
from qdqlint.repairs.observers import (
    Observer,
    integer_range,
    observers_of,
    observers_replaced,
    recalibrate,
    rounders_of,
)
from qdqlint.repairs.output_error import FloatOutputs

_STRENGTHS = ((0, 0), (0.25, 0), (0.5, 0), (0, 1), (0.25, 0.75), (0.5, 0.5), (0.75, 0.25))
"""A factor is the channel's range to the first power, over its weights' range to the second."""
_MOST_SMOOTHING = 256.0
_OFTEN_ACTIVE = 0.25
"""The range of a channel that is nonzero less often says little about what new inputs will give it."""


@torch.inference_mode(False)
def smooth(prepared: nn.Module, batches: Iterable[Any]) -> None:
    """Evens out the channels of activations, and keeps the float function.

    A channel is divided in the norm, layer or constant factor that writes it, and multiplied in all that read
    it. The result is kept only if the simulated model is better with it.
    """
    calls = as_calls(batches)
    if not (paths := channel_paths(prepared, calls[0])):
        return
    floats = FloatOutputs(prepared, calls)
    error_before = floats.error(rounders_of(prepared))
    originals: dict[str, Tensor] = {}
    changed: set[Observer] = set()
    for path, statistics in zip(paths, _channel_statistics(prepared, paths, floats.calls), strict=True):
        factors = _PathError(prepared, path, statistics).best_factors()
        if (factors != 1).any():
            for name, values in _smoothed_tensors(prepared, path, factors).items():
                originals.setdefault(name, attribute_at(prepared, name))
                replace_attribute(prepared, name, values)
            changed |= _observers_on(prepared, path)
    states = {each: vars(each) | {"_buffers": each._buffers.copy()} for each in changed}
    recalibrate(prepared, calls, changed)
    if floats.error(rounders_of(prepared)) >= error_before:
        for name, values in originals.items():
            replace_attribute(prepared, name, values.detach())
        for observer, state in states.items():
            vars(observer).update(state)


def _observers_on(prepared: nn.Module, path: ChannelPath) -> set[Observer]:
    layers = [path.writer, *(reader for reader, _ in path.readers)]
    nodes = [*path.channels, path.writer.node]
    nodes += [node for layer in layers for node in layer.node.all_input_nodes if node is not layer.input]
    # In the eager flow, a module's observer is its child.
    modules = (attribute_at(prepared, node.target) for node in nodes if node.op == "call_module")
    return {observer for module in modules for observer in observers_of(module)}


class _ChannelStatistics:
    """Of one value, by the writer's channels."""

    def __init__(self, channels: Tensor, count: int) -> None:
        self._channels = channels
        self.low, self.high, self.energy, self.activity = torch.zeros(4, count)

    def add(self, values: Tensor) -> None:
        shape, channels = self._channels.shape, self._channels.flatten()
        if any(size not in (1, given) for size, given in zip(shape, values.shape, strict=True)):
            return  # The batch is folded into an axis of channels, and this one has another size.
        axes, values = [axis for axis, size in enumerate((1, *shape)) if size == 1], values[None].float()
        self.low.scatter_reduce_(0, channels, values.amin(axes).flatten().cpu(), "amin")
        self.high.scatter_reduce_(0, channels, values.amax(axes).flatten().cpu(), "amax")
        self.energy.index_add_(0, channels, values.square().mean(axes).flatten().cpu())
        active = values.ne(0).float().mean(axes).flatten().cpu()
        self.activity += torch.zeros_like(self.activity).scatter_reduce_(0, channels, active, "amax")


def _channel_statistics(
    prepared: nn.Module, paths: list[ChannelPath], calls: list[Call]
) -> list[dict[fx.Node, _ChannelStatistics]]:
    by_path = [
        {node: _ChannelStatistics(channels, len(path.is_movable)) for node, channels in path.channels.items()}
        for path in paths
    ]
    by_name: dict[str, list[_ChannelStatistics]] = {}
    for statistics in by_path:
        for node, each in statistics.items():
            by_name.setdefault(node.name, []).append(each)
    graph = graph_of(prepared)
    with observers_replaced(prepared, {}):
        for call in calls:
            walk = GraphWalk(prepared, graph, [call])
            for node in graph.nodes:
                walk.run(node)
                for each in by_name.get(node.name, ()):
                    each.add(walk.values(node)[0])
    for each in (each for statistics in by_path for each in statistics.values()):
        each.energy /= len(calls)
        each.activity /= len(calls)
    return by_path


def _reader_weight(prepared: nn.Module, reader: GraphLayer) -> Tensor:
    """[groups, rows of a group, channels of a group, kernel]"""
    weight: Tensor = attribute_at(prepared, reader.weight_name).detach().float().cpu()
    groups = reader.geometry.get("groups", 1)
    if weight.numel() == groups:
        return weight.reshape(groups, 1, 1, 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _smoothed_tensors(prepared: nn.Module, path: ChannelPath, factors: Tensor) -> dict[str, Tensor]:
    tensors = {
        name: attribute_at(prepared, name).detach().cpu().reshape(len(factors), -1) / factors[:, None]
        for name in filter(None, (path.writer.weight_name, path.writer.bias_name))
    }
    for reader, channels in path.readers:
        weight = _reader_weight(prepared, reader)
        tensors[reader.weight_name] = weight * factors[channels].view(len(weight), 1, -1, 1)
    return tensors


def _rounding_variance(observer: Observer | None, widths: Tensor) -> Tensor:
    """For rows with ranges of these widths."""
    dtype = getattr(observer, "target_dtype", None) or getattr(observer, "dtype", torch.float32)
    if getattr(dtype, "is_floating_point", False):
        return torch.zeros_like(widths)
    if not hasattr(observer, "ch_axis") and not hasattr(observer, "block_size"):
        widths = widths.max().expand_as(widths)
    low, high = integer_range(observer)
    return (widths / (high - low)).clamp(min=float(getattr(observer, "eps", None) or 0)).square() / 12


def _over_median(ranges: Tensor) -> Tensor:
    return torch.where(ranges > 0, ranges / ranges[ranges > 0].median(), 1)


class _PathError:
    """Estimates the error that rounding a path's activations and weights leaves in its readers' outputs."""

    def __init__(
        self, prepared: nn.Module, path: ChannelPath, statistics: dict[fx.Node, _ChannelStatistics]
    ) -> None:
        self._path, count = path, len(path.is_movable)
        self._ranges = torch.stack([torch.maximum(-x.low, x.high) for x in statistics.values()]).amax(0)
        activity = torch.stack([each.activity for each in statistics.values()]).amin(0)
        self._rarity = (1 - activity / _OFTEN_ACTIVE).clamp(min=0)
        self._observed = {x: each for node, each in statistics.items() if (x := observer_at(prepared, node))}
        self._written = (
            attribute_at(prepared, path.writer.weight_name).detach().float().cpu().reshape(count, -1)
        )
        self._readers: list[tuple[Observer, Tensor, Tensor, Tensor]] = []
        self._read_ranges, self._output_energy = torch.zeros(2, count)
        for reader, channels in path.readers:
            weight, energy = _reader_weight(prepared, reader), statistics[reader.input].energy[channels]
            magnitudes = weight.abs().amax(3)
            self._read_ranges.scatter_reduce_(0, channels, magnitudes.amax(1).flatten(), "amax")
            self._output_energy.index_add_(0, channels, weight.square().sum((1, 3)).flatten() * energy)
            self._readers.append((reader.observer, channels, magnitudes, energy * weight.shape[3]))

    def best_factors(self) -> Tensor:
        ranges, read_ranges = _over_median(self._ranges), _over_median(self._read_ranges)
        candidates = (
            (ranges**first / read_ranges**second).clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)
            for first, second in _STRENGTHS
        )
        return min(map(self._with_room_for_rare_channels, candidates), key=self._error)

    def _with_room_for_rare_channels(self, factors: Tensor) -> Tensor:
        """One that was never active shrinks with the tensor's range, so it clips no sooner than before."""
        is_movable = self._path.is_movable
        shrinking = self._ranges.max() / (self._ranges / factors.where(is_movable, 1)).max()
        return factors.maximum(self._rarity * shrinking.nan_to_num(1)).where(is_movable, 1)

    def _error(self, factors: Tensor) -> float:
        widths = 2 * self._written.abs().amax(1) / factors
        noises = [(_rounding_variance(self._path.writer.observer, widths), self._written.square().mean(1))]
        for observer, each in self._observed.items():
            width = (each.high / factors).max() - (each.low / factors).min()
            noises.append((_rounding_variance(observer, width), each.energy))
        # A channel's noise reaches the output in the same proportion as its signal.
        shares = sum((noise * factors**2 / signal.clamp(min=1e-30)).clamp(max=1) for noise, signal in noises)
        total = (shares * self._output_energy).sum()
        for observer, channels, magnitudes, energy in self._readers:
            read = factors[channels].view(len(magnitudes), 1, -1)
            noise = _rounding_variance(observer, 2 * (magnitudes * read).amax(2, keepdim=True))
            total += (noise * (energy.view_as(read) / read**2).sum(2, keepdim=True)).sum()
        return float(total)
