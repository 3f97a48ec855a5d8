"""Keeps what a library overwrites in a model, and puts the float model together again from that."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.capture.constructions import inherit_origin
from qdqlint.worker.compare.tensors import own_parameter
from qdqlint.worker.flows.in_place.shared_copies import frozen_parameter, is_plain, shared_copy
from qdqlint.worker.flows.in_place.spill import (
    NoRoomError,
    SpilledTensor,
    is_worth_spilling,
    loaded,
    set_aside,
    spilled,
)
from qdqlint.worker.flows.in_place.weight_parameters import unregistered_weight

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks")
_Member = tuple[str, object]
"""A table of a module, and a key in it."""


@dataclass(frozen=True)
class FloatState:
    """The run's fact about a module that a library has changed: what it takes to undo the change."""

    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    """The float values of those that were replaced or overwritten. The large ones lie on disk."""
    module: nn.Module | None = None
    """The whole float module, where one of another class took its place."""
    cls: type[nn.Module] | None = None
    """Its class, where the library has assigned another."""
    added: frozenset[_Member] = frozenset()
    no_room: str | None = None
    """Why a large parameter is still in memory."""

    @property
    def is_replaced(self) -> bool:
        return bool(self.parameters) or self.module is not None


def float_state(module: nn.Module) -> FloatState:
    return capture.state().fact(module, FloatState) or FloatState()


def undo_later(module: nn.Module, members: Iterable[_Member]) -> None:
    """Leaves these out of the float model. For what a library has added where no snapshot saw it."""
    state = float_state(module)
    capture.state().remember(module, replace(state, added=state.added.union(members)))


class _SharedCopies(weakref.WeakSet[nn.Module]):
    """Our copies of a module, which share the memory of its parameters."""

    def for_copy(self) -> None:
        return None


class _Copied(weakref.WeakSet[nn.Module]):
    """The script's modules that have got such a copy since it last began to train."""


def _tracked(module: nn.Module, copy: nn.Module) -> nn.Module:
    copies = capture.state().fact(module, _SharedCopies) or _SharedCopies()
    copies.add(copy)
    capture.state().remember(module, copies)
    capture.state().part(_Copied).add(module)
    return copy


def track_copy(root: nn.Module, copy: nn.Module) -> None:
    """Keeps the script's training from a copy of `root` that `float_and_quantized` did not make."""
    modules = dict(root.named_modules())
    for name, each in copy.named_modules():
        if name in modules:
            _tracked(modules[name], each)


def unshare_trainable() -> None:
    """Gives our copies weights of their own, ahead of a training step that would change a conversion."""
    state, kept = capture.state(), dict[tuple[int, object], Tensor]()
    while copied := state.part(_Copied):
        module = copied.pop()
        for name, value in module.named_parameters(recurse=False):
            is_trained = value.requires_grad and is_plain(value)
            for copy in _copies_sharing(module, name, value.data_ptr()) if is_trained else ():
                if (key := (value.data_ptr(), value.shape)) not in kept:  # Tied weights are kept once.
                    kept[key] = set_aside(value)
                copy._parameters[name] = frozen_parameter(kept[key])


def _copies_sharing(module: nn.Module, name: str, address: int | None) -> Iterator[nn.Module]:
    for copy in capture.state().fact(module, _SharedCopies) or ():
        shared = copy._parameters.get(name)
        if shared is not None and is_plain(shared) and shared.data_ptr() == address:
            yield copy


class ModuleSnapshot:
    """One module before a library changes it. `by_value` is for a library that writes into its parameters.

    A library that quantizes while it loads gives the float `parameters`, which the module never holds.
    """

    def __init__(
        self, module: nn.Module, by_value: bool = False, parameters: Mapping[str, Tensor] | None = None
    ) -> None:
        self.module = module
        self._cls, self._members = type(module), _members(module)
        own = dict(module.named_parameters(recurse=False)) | unregistered_weight(module)
        self._parameters: dict[str, Tensor] = dict(parameters or own)
        self._replaced: dict[str, Tensor] = {}
        self._addresses: dict[str, int] = {}
        self._no_room: str | None = None
        for name, value in self._parameters.items() if by_value else ():
            if is_plain(value):
                self._addresses[name] = value.data_ptr()
                self.spill(name)
                if self._parameters[name] is value:
                    self._parameters[name] = value.detach().clone()

    def spill(self, name: str) -> None:
        """Lets go of a large parameter's memory, so that the script frees it when it would without us."""
        value = self._parameters.get(name)
        if value is not None and is_plain(value) and is_worth_spilling(value):
            try:
                self._parameters[name] = spilled(value)
            except NoRoomError as error:
                self._no_room = str(error)

    def keep_changes(self, after: nn.Module) -> bool:
        """Gives `after`, which now stands in the module's place, its `FloatState`. False if it needs none."""
        unregistered = unregistered_weight(after)
        for name, value in self._parameters.items():
            if not _is_same(value, unregistered.get(name, own_parameter(after, name))):
                self.spill(name)
                self._replaced[name] = frozen_parameter(self._parameters[name])
                # An earlier conversion may not be measured yet, and must not see what was written.
                for copy in _copies_sharing(self.module, name, self._addresses.get(name)):
                    copy._parameters[name] = frozen_parameter(self._replaced[name])
        earlier, is_itself = float_state(self.module), after is self.module
        is_foreign = not is_itself and type(after) not in (self._cls, nn.Linear, nn.Embedding)
        cls = self._cls if is_itself and type(after) is not self._cls else None
        added = _members(after) - self._members if is_itself else frozenset()
        if not (self._replaced or is_foreign or cls or added):
            return False
        whole = self.as_it_was() if is_foreign and earlier.module is None else earlier.module
        parameters, no_room = {**self._replaced, **earlier.parameters}, self._no_room or earlier.no_room
        state = FloatState(parameters, whole, earlier.cls or cls, earlier.added | added, no_room)
        capture.state().remember(after, state)
        return True

    def as_it_was(self) -> nn.Module:
        """A copy of a module that was swapped for another."""
        copy = shared_copy(self.module)
        copy._parameters.update(self._replaced)  # type: ignore[arg-type]
        return copy


class ModelSnapshot:
    """Every module of a model, before a library changes it."""

    def __init__(self, model: nn.Module, by_value: bool) -> None:
        self._model = model
        self.modules = {name: ModuleSnapshot(module, by_value) for name, module in model.named_modules()}

    @contextlib.contextmanager
    def spilling(self, run: capture.Listener) -> Iterator[None]:
        """Spills each weight as it is replaced: afterwards, both models would have been in memory."""
        by_module = {id(each.module): each for each in self.modules.values()}

        def replacing(module: nn.Module, name: str, value: Tensor | None) -> None:
            if id(module) in by_module and value is not None and not is_plain(value):
                with run.guarded():
                    by_module[id(module)].spill(name)

        with nn.modules.module.register_module_parameter_registration_hook(replacing):
            yield

    def _with_successors(self) -> list[tuple[str, ModuleSnapshot, nn.Module]]:
        modules = self._model.named_modules()
        return [(name, self.modules[name], module) for name, module in modules if name in self.modules]

    def follow_swaps(self) -> list[tuple[ModuleSnapshot, nn.Module]]:
        """The modules that were swapped, each with its successor, which now gets its line in the source."""
        swaps = [(each, after) for _, each, after in self._with_successors() if after is not each.module]
        for each, after in swaps:
            inherit_origin(after, each.module)
        return swaps

    def keep_changes(self) -> set[str]:
        """Returns the names of the modules that have changed."""
        return {name for name, each, after in self._with_successors() if each.keep_changes(after)}


def _members(module: nn.Module) -> frozenset[_Member]:
    members: list[_Member] = [(table, key) for table in _TABLES for key in getattr(module, table).keys()]  # noqa: SIM118
    return frozenset(members + [("__dict__", "forward")] * ("forward" in vars(module)))


def _is_same(before: Tensor, after: Tensor | None) -> bool:
    if after is None or after is before or not is_plain(after):
        return after is before
    before = loaded(before) if isinstance(before, SpilledTensor) else before
    # A config that skips a weight may still wrap it in a new parameter, or move it.
    is_alike = is_plain(before) and after.dtype == before.dtype
    return is_alike and (after.data_ptr() == before.data_ptr() or after.equal(before.to(after.device)))


def float_and_quantized(root: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Shared copies of a model, as it was and as it is. The second's modules keep their `FloatState`."""

    originals = {
        id(now): value
        for module in root.modules()
        for name, value in float_state(module).parameters.items()
        if (now := own_parameter(module, name)) is not None
    }

    def state_of(module: nn.Module) -> FloatState:
        # The script may have given it another module's quantized weight, to tie the two again.
        state = float_state(module)
        tied = {name: originals[id(x)] for name, x in module._parameters.items() if id(x) in originals}
        return replace(state, parameters={**tied, **state.parameters}) if tied else state

    def with_state(module: nn.Module, copy: nn.Module) -> nn.Module:
        capture.state().remember(copy, state_of(module))
        return _tracked(module, copy)

    reference = shared_copy(root, lambda module, copy: _tracked(module, _undo(state_of(module), copy)))
    return reference, shared_copy(root, with_state)


def _undo(state: FloatState, copy: nn.Module) -> nn.Module:
    if state.module is not None:
        return state.module
    if state.cls:
        object.__setattr__(copy, "__class__", state.cls)
    for table, key in state.added:
        getattr(copy, table).pop(key, None)
    for name, value in state.parameters.items():
        # The script may have moved or cast the model since. A cast to 8 bits is the library's.
        now, bias = copy._parameters.get(name), copy._parameters.get("bias")
        if now is not None and not is_plain(now) and bias is not None and is_plain(bias):
            now = bias  # Some tensor subclasses keep their dtype through a cast.
        if now is not None and now.is_floating_point() and now.dtype.itemsize > 1:
            value = value.to(now.device, now.dtype)
        vars(copy).pop(name, None)
        copy._buffers.pop(name, None)
        copy._parameters[name] = frozen_parameter(value)
    return copy
