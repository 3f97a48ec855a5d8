"""Describes `squeeze` to the worker, and registers itself when it is imported."""

from fnmatch import fnmatchcase

import squeeze
from torch import nn

from qdqlint.report import QParams
from qdqlint.worker import flows
from qdqlint.worker.flows.config_history import key_locator
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.entry_points import wrap_entry_point
from qdqlint.worker.flows.in_place.layers import Quantization
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import ModuleOverride


def described(packed):
    top = 2 ** (packed.bits - 1) - 1
    granularity = "per-channel" if packed.per_row else "per-tensor"
    return Quantization(
        QParams(f"int{packed.bits}", granularity, quant_min=-top, quant_max=top), packed.unpack
    )


def candidate(scheme):
    return WeightCandidate(
        scheme, f"{scheme} weights", lambda x: described(squeeze.PackedLinear(x, None, scheme))
    )


class Squeeze(InPlaceLibrary):
    flow = "squeeze"

    def quantization(self, reference, counterpart):
        return described(counterpart) if isinstance(counterpart, squeeze.PackedLinear) else None

    def overrides(self, model, arguments, location):
        def by_glob(glob, excludes):
            line = key_locator(location)(glob)
            return ModuleOverride("name", glob, line, lambda name, _: fnmatchcase(name, glob), excludes)

        ignored = [by_glob(glob, True) for glob in arguments["ignore"]]
        named = [by_glob(glob, False) for glob in arguments["schemes"] or ()]
        default = ModuleOverride("global", "", location, lambda _, module: isinstance(module, nn.Linear))
        return [*ignored, *named, default]

    def candidates(self, pair, layers, custom):
        if pair.layer.quantized:
            now = (pair.counterpart.bits, pair.counterpart.per_row)
            yield from (candidate(scheme) for scheme, each in squeeze.SCHEMES.items() if each > now)


flows.register("squeeze", {"squeeze": lambda library: wrap_entry_point(library, "compress", Squeeze())})
