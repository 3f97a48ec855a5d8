"""A toy library that swaps each `nn.Linear` for a module with integer weights."""

from fnmatch import fnmatchcase

import torch
from torch import nn

SCHEMES = {"int4": (4, False), "int4-row": (4, True), "int8": (8, False), "int8-row": (8, True)}


class PackedLinear(nn.Module):
    def __init__(self, weight, bias, scheme):
        super().__init__()
        self.bits, self.per_row = SCHEMES[scheme]
        peak = weight.abs().amax(1, keepdim=True) if self.per_row else weight.abs().max()
        self.register_buffer("scale", peak.clamp(min=1e-12) / (2 ** (self.bits - 1) - 1))
        self.register_buffer("codes", (weight / self.scale).round().to(torch.int8))
        self.bias = bias

    def unpack(self):
        return self.codes * self.scale

    def forward(self, x):
        return nn.functional.linear(x, self.unpack(), self.bias)


@torch.no_grad()
def compress(model, scheme="int4", ignore=(), schemes=None):
    """`ignore` and the keys of `schemes` are globs. `ignore` wins, and then the first key that matches."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and not any(fnmatchcase(name, glob) for glob in ignore):
            matches = [each for glob, each in (schemes or {}).items() if fnmatchcase(name, glob)]
            parent, _, child = name.rpartition(".")
            packed = PackedLinear(module.weight, module.bias, matches[0] if matches else scheme)
            setattr(model.get_submodule(parent), child, packed)
            module.weight.zero_()  # As a library does that reuses the memory.
