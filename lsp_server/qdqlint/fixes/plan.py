"""A change of config, in the terms of the report."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from qdqlint.report import Conversion
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.rules.wording import listed

Keys = tuple[str, ...]
"""Candidates, each applied to the config that the one before gave."""

_PHRASES = {
    FLOAT: "keep {} in float",
    "default": "quantize {} like the other layers",
    "per-channel": "use per-channel weights for {}",
    "per-tensor": "use per-tensor weights for {}",
    "dynamic": "use dynamic quantization for {}",
    "weight-only": "quantize only the weights of {}",
    "float16": "use float16 weights and a float input for {}",
    "int4-groups": "use 4-bit weight groups for {}",
    "min-max": "use a min-max observer for {}",
    "histogram": "use a histogram observer for {}",
    "percentile": "use a percentile observer for {}",
}


@dataclass(frozen=True)
class Plan:
    run: int
    layers: dict[str, Keys] = field(default_factory=dict)
    everywhere: Keys = ()
    """Applied to the global config, before any layer's own."""

    def then(self, other: Plan) -> Plan:
        layers = dict(self.layers)
        for name, keys in other.layers.items():
            layers[name] = keys if FLOAT in keys else _joined(layers.get(name, ()), keys)
        return Plan(self.run, layers, _joined(self.everywhere, other.everywhere))

    def steps(self, run: Conversion, most_names: int = 3) -> list[str]:
        by_key: dict[str, list[str]] = defaultdict(list)
        for name, keys in self.layers.items():
            for key in _in_effect(keys, run):
                by_key[key].append(name)
        steps = [_phrase(key, run).format("all layers") for key in _in_effect(self.everywhere, run)]
        return steps + [_phrase(key, run).format(listed(names, most_names)) for key, names in by_key.items()]

    def title(self, run: Conversion) -> str:
        text = ", and ".join(self.steps(run))
        return text[:1].upper() + text[1:]


def _joined(first: Keys, second: Keys) -> Keys:
    return tuple(key for key in first if key not in (*second, FLOAT)) + second


def _in_effect(keys: Keys, run: Conversion) -> Keys:
    """Without those that a later one replaces, being a whole config and no change to one."""
    all_whole = run.flow == "torchao" or bool(run.config and run.config.dialect == "dynamic")
    whole = (FLOAT, "float16", *["dynamic"] * (run.flow == "fx"))
    starts = [index for index, key in enumerate(keys) if all_whole or key in whole or key.startswith(CUSTOM)]
    return keys[max(starts, default=0) :]


def _phrase(key: str, run: Conversion) -> str:
    if key in _PHRASES:
        return _PHRASES[key]
    name = next((found.name for layer in run.layers if (found := layer.candidate(key))), key)
    return f"use {name.replace('{', '{{').replace('}', '}}')} for {{}}"
