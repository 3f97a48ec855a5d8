"""What a fix does, in words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qdqlint.fixes.dialects.registry import dialect_of
from qdqlint.fixes.patterns import module_names, patterns_of
from qdqlint.report import Conversion, Report
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import CUSTOM, FLOAT, FUSE_NORM, FUSED_WITH, REDUCE_RANGE
from qdqlint.report.repairs import LIBRARY_REPAIRS, REPAIR_NAMES
from qdqlint.rules.fix_types import Fix, RenamePattern, SetConfig
from qdqlint.rules.wording import capitalized, counted, listed

_LONGEST_TITLE = 110
_MOST_WITHOUT_PATTERN = 2
_WEIGHT_FORMAT = re.compile(
    r"(?P<dtype>int\d)-(?:g(?P<group>\d+)|channel|weights)(?P<asymmetric>-asymmetric)?"
)
_PHRASES = {
    FLOAT: "keep {} in float",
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
    return capitalized(config_phrase(fix, conversion))


def config_phrase(fix: SetConfig, conversion: Conversion) -> str:
    """One line, however many layers the fix names."""
    if fix.repairs:
        config = config_phrase(replace(fix, repairs=()), conversion)
        return ", and ".join(filter(None, [config, _repair_phrase(fix.repairs, 2)]))
    whole = ", and ".join(phrases(fix, conversion))
    if len(whole) <= _LONGEST_TITLE or not fix.layers or (len(fix.layers) == 1 and not fix.everywhere):
        return whole
    if default := _default_phrases(fix, conversion):
        exceptions = f"with other configs for {len(fix.layers)} of them{_costs(fix.layers, conversion)}"
        if set(fix.layers.values()) == {(FLOAT,)}:
            exceptions = f"but keep {len(fix.layers)} of them in float"
        return f"{', and '.join(default)}, {exceptions}"
    groups = sorted(_layers_by_key(fix, conversion).items(), key=lambda each: -len(each[1]))
    parts = [_phrase(key, counted(len(names), "layer"), conversion) for key, names in groups]
    if len(whole := ", and ".join(parts)) <= _LONGEST_TITLE:
        return whole
    others = len(fix.layers) - len(groups[0][1])
    more = f", and other configs for {others} more" * bool(others)
    untold = {name: keys for name, keys in fix.layers.items() if FLOAT not in keys or groups[0][0] != FLOAT}
    return parts[0] + more + _costs(untold, conversion)


def _costs(exceptions: Mapping[str, Keys], conversion: Conversion) -> str:
    """What a shortened title must not hide: the weights that lose bits, and the layers that go to float."""
    layers, fewer_bits = conversion.layers_by_name(), {}
    for name, keys in exceptions.items():
        if (layer := layers.get(name)) and layer.weight_qparams:
            weights = [found.weight for key in keys if (found := layer.candidate(key)) and found.weight]
            if weights and weights[-1].bits < layer.weight_qparams.bits:
                fewer_bits[name] = weights[-1].bits
    costs = [f"{len(fewer_bits)} with fewer bits, down to {min(fewer_bits.values())}"] if fewer_bits else []
    if floats := sum(keys[-1:] == (FLOAT,) for keys in exceptions.values()):
        costs.append(f"{floats} in float")
    return f" ({'; '.join(costs)})" if costs else ""


def phrases(fix: SetConfig, conversion: Conversion, most_names: int = 3) -> list[str]:
    """One for each candidate, such as "keep head and tail in float"."""
    groups = _layers_by_key(fix, conversion).items()
    exceptions = (
        _phrase(key, name_layers(names, conversion, most_names), conversion) for key, names in groups
    )
    repairs = [_repair_phrase(fix.repairs)] if fix.repairs else []
    return [*_default_phrases(fix, conversion), *exceptions, *repairs]


def _repair_phrase(keys: Keys, most_names: int = len(REPAIR_NAMES)) -> str:
    if LIBRARY_REPAIRS.issuperset(keys):
        return f"round with {listed([REPAIR_NAMES[key] for key in keys])}"
    return f"repair with {listed([REPAIR_NAMES[key] for key in keys], most_names)}"


def _default_phrases(fix: SetConfig, conversion: Conversion) -> list[str]:
    def layers(key: str) -> str:
        if key != FUSE_NORM:
            return "all layers"
        names = [layer.fqn for layer in conversion.takers(key)]
        return listed(names) if len(names) <= _MOST_WITHOUT_PATTERN else counted(len(names), "layer")

    return [_phrase(key, layers(key), conversion) for key in _in_effect(fix.everywhere, conversion)]


def _layers_by_key(fix: SetConfig, conversion: Conversion) -> dict[str, list[str]]:
    """Without the keys that an exception only repeats from the default."""
    by_key = defaultdict(list)
    for name, keys in fix.layers.items():
        in_effect = _in_effect(keys, conversion)
        for key in [each for each in in_effect if each not in fix.everywhere] or in_effect:
            by_key[key].append(name)
    return by_key


def name_layers(names: Sequence[str], conversion: Conversion, most: int) -> str:
    if len(names) <= _MOST_WITHOUT_PATTERN:
        return listed(names, most)
    sizes: dict[str, int] = {}
    for pattern in patterns_of(names, module_names(conversion)):
        # Names that share nothing read better in a sentence than in braces.
        sizes |= {str(pattern): len(pattern.names)} if pattern.parts[1:] else dict.fromkeys(pattern.names, 1)
    texts, left_out = list(sizes)[:most], sum(list(sizes.values())[most:])
    return f"{', '.join(texts)} and {left_out} more" if left_out else listed(texts, most)


def _in_effect(keys: Keys, conversion: Conversion) -> Keys:
    """Without those before the last one that is a whole config."""
    for index in range(len(keys) - 1, 0, -1):
        key, dialect = keys[index], dialect_of(conversion)
        if key == FLOAT or key.startswith(CUSTOM) or (dialect and dialect.is_whole_config(key, conversion)):
            return keys[index:]
    return keys


def _phrase(key: str, layers: str, conversion: Conversion) -> str:
    if key == "dynamic" and conversion.flow == "torchao":
        # The layers may be dynamic already, with one scale.
        return f"use dynamic per-token quantization for {layers}"
    if key == FUSE_NORM:
        names = (found.name for layer in conversion.layers if (found := layer.candidate(key)))
        kinds = sorted({name.removeprefix(FUSED_WITH) for name in names}, key=str.lower)
        return f"fuse the {' or '.join(kinds)} into {layers}"
    if key in _PHRASES:
        return _PHRASES[key].format(layers)
    if found_format := _WEIGHT_FORMAT.fullmatch(key):
        dtype, group, is_asymmetric = found_format.groups()
        weights = f"{dtype} weights in groups of {group}" if group else f"{dtype} per-channel weights"
        return f"use {'asymmetric ' * bool(is_asymmetric)}{weights} for {layers}"
    name = next((found.name for layer in conversion.layers if (found := layer.candidate(key))), key)
    return f"use {name} for {layers}"
