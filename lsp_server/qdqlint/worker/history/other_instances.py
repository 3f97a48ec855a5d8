"""Finds float models in the script's variables that look like the quantized one, but have other weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from qdqlint.report.module_names import joined
from qdqlint.worker.capture.usercode import is_user_file, stack
from qdqlint.worker.flows.in_place.shared_copies import is_plain
from qdqlint.worker.flows.in_place.spill import loaded
from qdqlint.worker.history.digests import Checksum, Digest, checksum
from qdqlint.worker.history.versions import Version


@dataclass(frozen=True)
class OtherInstance:
    """A float model of the same class and shapes. It is known by its first and its last weight."""

    variable: str
    weights: Digest

    def has_weights_of(self, version: Version) -> bool:
        """By the values, since a digest knows a weight that lies on disk only by its address."""
        own = dict(version.module().named_parameters(remove_duplicate=False))
        found = ((own.get(joined(*member)), mark) for member, mark in self.weights.items())
        return any(weight is not None and checksum(loaded(weight)) == mark for weight, mark in found)


def other_instance(origin: Version) -> OtherInstance | None:
    """None also if the script has a float model with the weights of `origin` to compare with."""
    models = {id(model): (name, model) for name, model in _variables(with_locals=origin.is_small)}
    found = [OtherInstance(name, x) for name, model in models.values() if (x := _weights_like(model, origin))]
    return found[0] if found and not any(each.has_weights_of(origin) for each in found) else None


def _variables(with_locals: bool) -> Iterator[tuple[str, nn.Module]]:
    """Before Python 3.13, reading a function's locals keeps their values alive until it returns."""
    for frame in stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            variables = {**frame.f_globals, **(frame.f_locals if with_locals else {})}
            yield from ((name, x) for name, x in variables.items() if issubclass(type(x), nn.Module))


def _weights_like(model: nn.Module, origin: Version) -> Digest:
    """Empty for a model of another class or other shapes."""
    modules = dict(model.named_modules(remove_duplicate=False))
    classes = {path: mark for (path, name), mark in origin.digest.items() if name == "__class__"}
    if classes != {path: type(each).__name__ for path, each in modules.items()}:
        return {}
    weights = []
    for path, module in model.named_modules():
        for name, each in module.named_parameters(recurse=False):
            mark = origin.digest.get((path, name))
            if (
                not is_plain(each)
                or each.is_meta
                or not (isinstance(mark, Checksum) and mark.shape == each.shape)
            ):
                return {}
            if each.dim() > 1:
                weights.append(((path, name), each.detach(), mark.dtype))
    return {member: checksum(each.to(dtype)) for member, each, dtype in weights[:1] + weights[-1:]}
