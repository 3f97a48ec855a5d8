"""What `quantize_` overwrote: enough to put the float and the fake-quantized model together again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.flows.torchao.spill import NoRoomError
from qdqlint.worker.flows.torchao.spilled import is_worth_spilling, spilled
from qdqlint.worker.flows.torchao.twins import frozen, is_plain, twin_of


@dataclass(frozen=True)
class Original:
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    """The float values of those that were replaced. The large ones lie on disk."""
    module: nn.Module | None = None
    """The whole float module, where one of another class took its place."""
    trained: nn.Module | None = None
    """The fake-quantized module that QAT trained."""
    no_room: str | None = None
    """Why a large parameter is still in memory."""

    @property
    def is_replaced(self) -> bool:
        return bool(self.parameters) or self.module is not None


_originals: SideTable[Original] = SideTable(copied=lambda original: original)


def original_of(module: nn.Module) -> Original:
    return _originals.get(module) or Original()


def is_fake_quantized(module: nn.Module) -> bool:
    return "FakeQuantized" in type(module).__name__


class Snapshot:
    """One module, before it is quantized."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor] | None = None) -> None:
        self.module = module
        self._parameters: dict[str, Tensor] = dict(parameters or module.named_parameters(recurse=False))
        self._no_room: str | None = None

    def set_aside(self, name: str) -> None:
        """Lets go of a parameter's memory, so that the script frees it when it would without us."""
        value = self._parameters.get(name)
        if value is not None and is_plain(value) and is_worth_spilling(value):
            try:
                self._parameters[name] = spilled(value)
            except NoRoomError as error:
                self._no_room = str(error)

    def remember_in(self, after: nn.Module) -> bool:
        """Returns whether `after` is quantized anew."""
        before, earlier = self.module, original_of(self.module)
        replaced = {}
        for name, value in self._parameters.items():
            if not _is_same(value, after._parameters.get(name)):
                self.set_aside(name)
                replaced[name] = frozen(self._parameters[name])

        def as_it_was() -> nn.Module:
            twin = twin_of(before)
            twin._parameters.update({name: each for name, each in replaced.items() if not is_plain(each)})
            return twin

        trained = as_it_was() if after is not before and is_fake_quantized(before) else earlier.trained
        is_foreign = type(after) not in (type(before), nn.Linear, nn.Embedding)
        if replaced or is_foreign or trained is not None:
            whole = as_it_was() if is_foreign and earlier.module is None else earlier.module
            parameters = {**replaced, **earlier.parameters}
            _originals[after] = Original(parameters, whole, trained, self._no_room or earlier.no_room)
        return bool(replaced) or is_foreign


@contextlib.contextmanager
def setting_aside(
    snapshots: Iterable[Snapshot], guarded: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    """Sets each weight aside as it is overwritten: afterwards, both models would have been in memory."""
    by_module = {id(snapshot.module): snapshot for snapshot in snapshots}

    def overwriting(module: nn.Module, name: str, value: Tensor | None) -> None:
        if id(module) in by_module and value is not None and not is_plain(value):
            with guarded():
                by_module[id(module)].set_aside(name)

    with nn.modules.module.register_module_parameter_registration_hook(overwriting):
        yield


def _is_same(before: Tensor, after: Tensor | None) -> bool:
    if after is None or after is before or not (is_plain(before) and is_plain(after)):
        return after is before
    # A config that skips a weight may still wrap it in a new parameter, or move it.
    return after.dtype == before.dtype and (
        after.data_ptr() == before.data_ptr() or after.equal(before.to(after.device))
    )


def float_model(root: nn.Module) -> nn.Module:
    return twin_of(root, _float_module)


def fake_quantized_model(root: nn.Module) -> nn.Module | None:
    if all(original_of(module).trained is None for module in root.modules()):
        return None
    return twin_of(root, lambda module: original_of(module).trained)


def _float_module(module: nn.Module) -> nn.Module | None:
    original = original_of(module)
    if original.module is not None or not original.parameters:
        return original.module
    twin = twin_of(module, lambda inner: None if inner is module else _float_module(inner))
    for name, value in original.parameters.items():
        # The script may have moved or cast the model since.
        now = module._parameters.get(name)
        follows = now is not None and now.is_floating_point()
        twin._parameters[name] = frozen(
            value.to(now.device, now.dtype) if now is not None and follows else value
        )
    return twin
