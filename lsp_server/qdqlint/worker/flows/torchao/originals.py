"""What `quantize_` overwrote: enough to put the float and the fake-quantized model together again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.flows.torchao.twins import frozen, is_plain, twin_of


@dataclass(frozen=True)
class Original:
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    """The float values of those that were replaced."""
    module: nn.Module | None = None
    """The whole float module, where one of another class took its place."""
    trained: nn.Module | None = None
    """The fake-quantized module that QAT trained."""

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
        self._module = module
        self._parameters = parameters or dict(module.named_parameters(recurse=False))

    def remember_in(self, after: nn.Module) -> bool:
        """Returns whether `after` is quantized anew."""
        before, earlier = self._module, original_of(self._module)
        replaced = {
            name: frozen(value)
            for name, value in self._parameters.items()
            if not _is_same(value, after._parameters.get(name))
        }
        trained = twin_of(before) if after is not before and is_fake_quantized(before) else earlier.trained
        is_foreign = type(after) not in (type(before), nn.Linear, nn.Embedding)
        if replaced or is_foreign or trained is not None:
            whole = twin_of(before) if is_foreign and earlier.module is None else earlier.module
            _originals[after] = Original({**replaced, **earlier.parameters}, whole, trained)
        return bool(replaced) or is_foreign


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
