"""A model as it was at one moment, out of reach of what the script and the libraries do to it later.

All versions of a run share the tensors that have the same values. Those of a large model lie on disk.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Collection, Hashable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.report.module_names import is_inside, joined
from qdqlint.worker import capture
from qdqlint.worker.flows.in_place.shared_copies import is_plain, shared_copy
from qdqlint.worker.flows.in_place.spill import is_worth_spilling, spilled
from qdqlint.worker.history.digests import Checksum, Digest, Member, checksum, digest_of, is_observer

_SMALL_BYTES = 16 << 20
"""A model up to this size is kept in memory."""


class Passthrough(nn.Module):
    """Stands where an observer or a fake quantizer was."""

    def forward(self, x: Any, *_: Any) -> Any:
        return x


class _KeptTensors(weakref.WeakValueDictionary[Hashable, Tensor]):
    """By their values and their device, for as long as a version holds them."""


@dataclass(frozen=True, eq=False)
class Version:
    """One such model. `module()` makes a copy of it that may be run."""

    _root: nn.Module
    _root_digest: Digest
    training: frozenset[str]
    """The modules that were in training mode."""
    is_small: bool
    _parts: tuple[tuple[str, Version], ...] = ()
    """Other versions that take the place of submodules, in this order."""
    _state: tuple[Version, Collection[Member]] | None = None

    @staticmethod
    def of(model: nn.Module, rounds: bool = False, like: Version | None = None) -> Version:
        """Unless it `rounds`, observers and fake quantization are left out. Raises `NoRoomError`.

        `like` is an earlier version, which serves again if nothing has changed.
        """
        with torch.inference_mode(False), torch.no_grad():
            digest, names = digest_of(model, rounds), {each: name for name, each in model.named_modules()}
            training = frozenset(name for each, name in names.items() if vars(each).get("training"))
            if like and like.digest == digest:
                return like if like.training == training else dataclasses.replace(like, training=training)
            tensors = itertools.chain(model.parameters(), model.buffers())
            is_small = sum(each.numel() * each.element_size() for each in tensors) <= _SMALL_BYTES

            def frozen(module: nn.Module, copy: nn.Module) -> nn.Module:
                if not rounds and is_observer(module):
                    return Passthrough()
                for table in (copy._parameters, copy._buffers, vars(copy)):
                    _keep_tensors(table, names[module], digest, is_small)
                if isinstance(module, fx.GraphModule):
                    vars(copy)["_graph"] = _copied(module.graph)
                return copy

            return Version(shared_copy(model, frozen), digest, training, is_small)

    @cached_property
    def digest(self) -> Digest:
        digest = self._root_digest
        for name, part in self._parts:
            digest = {member: mark for member, mark in digest.items() if not is_inside(member[0], name)}
            digest |= {(joined(name, path), key): mark for (path, key), mark in part.digest.items()}
        return digest

    @property
    def is_graph(self) -> bool:
        return isinstance(self._root, fx.GraphModule)

    def with_part(self, name: str, part: Version) -> Version:
        return dataclasses.replace(self, _parts=(*self._parts, (name, part))) if name else part

    def with_state(self, source: Version, members: Collection[Member]) -> Version:
        """With the values that these members have in `source`."""
        return dataclasses.replace(self, _state=(source, members)) if members else self

    def module(self) -> nn.Module:
        model = shared_copy(self._root, _with_own_attributes)
        for name, part in self._parts:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent)._modules[child] = part.module()
        if self._state:
            copy_members(self._state[0].module(), model, self._state[1])
        return model


def copy_members(source: nn.Module, model: nn.Module, members: Collection[Member]) -> None:
    modules = dict(model.named_modules())
    for path, name in (member for member in members if member[0] in modules):
        own = modules[path]
        table = next((each for each in (own._buffers, own._parameters) if name in each), vars(own))
        table[name] = getattr(source.get_submodule(path), name, None)


def _keep_tensors(table: dict[str, Any], path: str, digest: Digest, is_small: bool) -> None:
    for name, value in list(table.items()):
        if isinstance(value, Tensor):
            known = digest.get((path, name))
            table[name] = _kept(value, is_small, known if isinstance(known, Checksum) else None)


def _kept(tensor: Tensor, is_small: bool, known: Checksum | None = None) -> Tensor:
    if not is_plain(tensor):
        # A large quantized weight is shared, since it cannot be read from disk op by op.
        return _with_kept_parts(tensor) if is_small and hasattr(tensor, "__tensor_flatten__") else tensor
    store, key = capture.state().part(_KeptTensors), (known or checksum(tensor), tensor.device)
    if (kept := store.get(key)) is None:
        is_spilled = not is_small and not tensor.is_quantized and is_worth_spilling(tensor)
        kept = store[key] = spilled(tensor) if is_spilled else tensor.detach().clone()
    return kept


def _with_kept_parts(tensor: Any) -> Any:
    names, context = tensor.__tensor_flatten__()
    parts = {name: _kept(getattr(tensor, name), is_small=True) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def _copied(graph: fx.Graph) -> fx.Graph:
    duplicate = fx.Graph()
    duplicate.output(duplicate.graph_copy(graph, {}))
    duplicate._codegen = graph._codegen
    return duplicate


def _with_own_attributes(module: nn.Module, copy: nn.Module) -> nn.Module:
    """A call may write to a tensor that is no buffer."""
    state = vars(copy)
    state.update({name: each.clone() for name, each in state.items() if type(each) is Tensor})
    packed = state.get("_packed_params")
    if isinstance(packed, torch.ScriptObject) and torch.backends.quantized.engine == "qnnpack":
        state["_packed_params"] = deepcopy(packed)  # It keeps the output scale of its first call.
    return copy
