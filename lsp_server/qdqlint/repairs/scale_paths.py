"""Finds, in the ops that a model really runs, where a scale for each channel can move into the weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from qdqlint.repairs.batches import Call
from qdqlint.repairs.module_tree import ModuleTree, TreeLayer
from qdqlint.repairs.stored_weight import is_quantized_tensor

_CASTS = {"to", "float", "type", "type_as", "contiguous", "clone", "detach"}
_KEEP_SCALES = {*_CASTS, "view", "reshape", "flatten", "relu", "relu_", "leaky_relu", "dropout"}
_VALUE_FREE_METHODS = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "numel",
    "stride",
    "is_contiguous",
    "is_floating_point",
}
_AFFINE_PLACES = {"linear": (1, 2), "layer_norm": (2, 3), "rms_norm": (2, 3)}
"""Where a function takes its weight and its bias."""

_Source = frozenset[int]
"""The ids of parameters. To scale their first dimension is to scale a tensor's last one."""


@dataclass
class ScalePath:
    """The model's output is the same if `sources` are divided by a positive scale for each channel, and
    the columns of `readers` are multiplied by it."""

    sources: list[Tensor]
    readers: list[TreeLayer]


@dataclass(eq=False)
class _ScaleTracer(TorchFunctionMode):
    """Follows each source through the ops that commute with a scale. Any other op rules the source out."""

    parameters: dict[int, Tensor]
    scaled: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    casts: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    ruled_out: set[int] = field(default_factory=set)
    used: set[int] = field(default_factory=set)
    used_otherwise: set[int] = field(default_factory=set)
    """The ids of parameters that some op reads other than as a weight or a bias."""
    reads: dict[int, set[_Source | None]] = field(default_factory=dict)
    """By the id of a linear layer's weight, the source of its input in each call."""
    roles: dict[int, set[_Source]] = field(default_factory=dict)
    """By the id of a parameter, each source that it is part of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _VALUE_FREE_METHODS and not isinstance(result, Tensor):
            return result
        source, followed = self._follow(name, args, kwargs, result)
        others = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self.used.update(*map(self._as_source, others))
        for tensor in followed:
            del others[[id(each) for each in others].index(id(tensor))]
        for tensor in others:
            self.ruled_out.update(self.scaled.get(tensor, ()))
            self.used_otherwise.update(self._as_source(tensor))
        if source:
            self.scaled[result] = source
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> tuple[_Source | None, list[Tensor]]:
        """The result's source, and the arguments whose scale is accounted for."""
        if not (args and isinstance(args[0], Tensor) and isinstance(result, Tensor) and result.ndim):
            return None, []
        x = args[0]

        def per_channel(tensor: Any) -> bool:
            return isinstance(tensor, Tensor) and tensor.shape[-1:] == result.shape[-1:]

        if name in _AFFINE_PLACES:
            places = zip(_AFFINE_PLACES[name], ("weight", "bias"), strict=True)
            weight, bias = (args[at] if at < len(args) else kwargs.get(key) for at, key in places)
            own = [weight] if bias is None or name == "rms_norm" else [weight, bias]
            if name == "linear":
                self.reads.setdefault(id(weight), set()).add(self.scaled.get(x))
            if all(map(self._as_source, own)) and weight.ndim == 1 + (name == "linear"):
                return self._start(own), own + [x] * (name == "linear")
        elif name in _KEEP_SCALES and per_channel(x) and result.dtype.is_floating_point:
            if name in _CASTS and self._as_source(x):
                self.casts[result] = self._as_source(x)
                return None, [x]
            if x in self.scaled:
                return self.scaled[x], [x]
        elif name in ("mul", "__mul__", "__rmul__") and len(args) == 2 and not kwargs:
            factors = list(filter(per_channel, args))
            for each in factors:
                if each.ndim == 1 and self._as_source(each):
                    return self._start([each]), [each]
            for each in reversed(factors):
                if each in self.scaled:
                    return self.scaled[each], [each]
        return None, []

    def _as_source(self, tensor: Any) -> _Source:
        """Empty unless it is a parameter, or one in another type."""
        if id(tensor) in self.parameters:
            return frozenset([id(tensor)])
        return self.casts.get(tensor, frozenset()) if isinstance(tensor, Tensor) else frozenset()

    def _start(self, tensors: list[Tensor]) -> _Source:
        source = frozenset(key for each in tensors for key in self._as_source(each))
        for key in source:
            self.roles.setdefault(key, set()).add(source)
        return source


def scale_paths(tree: ModuleTree, calls: list[Call]) -> list[ScalePath]:
    tracer = _ScaleTracer({id(each): each for each in tree.model.parameters()})
    for call in calls:
        output = tree.run(call, inside=tracer)
        # What outlives the pass is part of its output, or of a cache.
        tracer.ruled_out.update(*tracer.scaled.values())
        del output
    readers: dict[_Source, list[int]] = {}
    for weight, sources in tracer.reads.items():
        for source in filter(None, sources):
            readers.setdefault(source, []).append(weight)

    def can_write(key: int) -> bool:
        layer = tree.layers.get(key)
        return layer is not None and not layer.stored.has_static_input

    def can_scale(key: int, source: _Source) -> bool:
        is_plain = not is_quantized_tensor(tracer.parameters[key])
        return key not in tracer.ruled_out and tracer.roles[key] == {source} and (is_plain or can_write(key))

    names = {id(each): name.split(".") for name, each in tree.model.named_parameters()}
    unused = [
        (names[key], each.shape[-1:]) for key, each in tracer.parameters.items() if key not in tracer.used
    ]

    def may_have_unseen_reader(source: _Source, weights: list[int]) -> bool:
        """A branch that no batch takes leaves a weight of the same width unused, in the same module."""
        parent, *others = (names[key][:-1] for key in (*source, *weights))
        while any(other[: len(parent)] != parent for other in others):
            parent = parent[:-1]
        width = tracer.parameters[weights[0]].shape[-1:]
        return any(name[: len(parent)] == parent and size == width for name, size in unused)

    return [
        ScalePath([tracer.parameters[key] for key in source], [tree.layers[key] for key in weights])
        for source, weights in readers.items()
        if all(can_write(key) and tracer.reads[key] == {source} and key not in source for key in weights)
        and all(can_scale(key, source) for key in source)
        and not tracer.used_otherwise.intersection([*source, *weights])
        and not may_have_unseen_reader(source, weights)
    ]
