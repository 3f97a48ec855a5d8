"""What a fix does, in words."""

from __future__ import annotations

from collections import defaultdict

from qdqlint.fixes.dialects.registry import dialect_of
from qdqlint.report import Conversion, Report
from qdqlint.report.layer import CUSTOM, FLOAT, FUSE_NORM, REDUCE_RANGE
from qdqlint.rules.fix_types import Fix, Keys, RenamePattern, SetConfig
from qdqlint.rules.wording import capitalized, listed

_PHRASES = {
    FLOAT: "keep {} in float",
    FUSE_NORM: "fuse the batch norm into {}",
    REDUCE_RANGE: "reduce the range of the activations to 7 bits",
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


def title_of(fix: Fix, report: Report) -> str:
    if isinstance(fix, SetConfig):
        conversion = report.conversions[fix.conversion_index]
        return config_title(fix, conversion) + f" in {conversion.name}" * (len(report.conversions) > 1)
    return f'Change "{fix.old}" to "{fix.new}"' if isinstance(fix, RenamePattern) else fix.title


def config_title(fix: SetConfig, conversion: Conversion) -> str:
    return capitalized(", and ".join(phrases(fix, conversion)))


def phrases(fix: SetConfig, conversion: Conversion, most_names: int = 3) -> list[str]:
    """One for each candidate, such as "keep head and tail in float"."""
    by_key: dict[str, list[str]] = defaultdict(list)
    for name, keys in fix.layers.items():
        for key in _in_effect(keys, conversion):
            by_key[key].append(name)
    found = [_phrase(key, "all layers", conversion) for key in _in_effect(fix.everywhere, conversion)]
    return found + [_phrase(key, listed(names, most_names), conversion) for key, names in by_key.items()]


def _in_effect(keys: Keys, conversion: Conversion) -> Keys:
    """Without those before the last one that is a whole config."""
    for index in range(len(keys) - 1, 0, -1):
        key, dialect = keys[index], dialect_of(conversion)
        if key == FLOAT or key.startswith(CUSTOM) or (dialect and dialect.is_whole_config(key, conversion)):
            return keys[index:]
    return keys


def _phrase(key: str, layers: str, conversion: Conversion) -> str:
    if key in _PHRASES:
        return _PHRASES[key].format(layers)
    name = next((found.name for layer in conversion.layers if (found := layer.candidate(key))), key)
    return f"use {name} for {layers}"
