"""Writes a change as entries at the end of `quant_cfg`, where they win, or as another stock config."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from qdqlint.fixes.builder import or_paste
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.modelopt.config import ALGORITHM, Config, Entry, rewrite_entry, statements
from qdqlint.fixes.globs import globs_of
from qdqlint.report import Conversion, Layer, Override
from qdqlint.report.layer import FLOAT

_WEIGHT, _INPUT, _ALL = "weight_quantizer", "input_quantizer", "*"
_Settings = dict[str, Any]
"""The new `cfg` of each kind of quantizer, or None to disable it."""
_ByLayer = dict[str, _Settings]
_STOCK: list[tuple[str, _Settings, str]] = [
    ("INT8_DEFAULT_CFG", {ALGORITHM: "smoothquant"}, "INT8_SMOOTHQUANT_CFG"),
    ("INT8_DEFAULT_CFG", {_INPUT: None}, "INT8_WEIGHT_ONLY_CFG"),
    ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", {ALGORITHM: "awq_lite"}, "INT4_AWQ_CFG"),
    ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", {_WEIGHT: {"num_bits": 8, "axis": 0}}, "INT8_WEIGHT_ONLY_CFG"),
]
"""The stock configs that one change turns into another."""


def is_whole_config(key: str, conversion: Conversion) -> bool:
    """As a default, "dynamic" leaves a convolution as it is."""
    return key == "dynamic"


def write(change: ConfigChange) -> None:
    for each in change.by_call():
        _write_call(each)


def _write_call(change: ConfigChange) -> None:
    defaults = _defaults(change)
    exceptions = {layer.module: _settings(layer, keys) for layer, keys in change.swaps}
    algorithms = [x.pop(ALGORITHM) for x in (*defaults.values(), *exceptions.values()) if ALGORITHM in x]
    algorithm, is_dict = next(iter(algorithms), None), change.config.dialect == "dict"

    def entries() -> list[Entry]:
        return list(_entries(change, defaults, exceptions))

    with or_paste(lambda: statements("config", entries(), algorithm, '"', is_dict)):
        config = Config(change, is_dict)
        if algorithm:
            algorithm = None if _switch(config, {ALGORITHM: algorithm}) else algorithm
        elif not config.is_edited and _switch(config, next(filter(None, defaults.values()), {})):
            defaults.clear()
        for override in change.conversion.overrides:
            _edit_in_place(change, override, defaults, exceptions)
        config.add(entries(), algorithm)


def _switch(config: Config, settings: _Settings) -> bool:
    return any(config.switch_stock(old, new) for old, step, new in _STOCK if step == settings)


def _settings(layer: Layer, keys: Sequence[str]) -> _Settings:
    if FLOAT in keys:
        return {_ALL: None}
    spellings = (found.spelling for key in keys if (found := layer.candidate(key)))
    return {kind: cfg for each in spellings if each for kind, cfg in ast.literal_eval(each).items()}


def _defaults(change: ConfigChange) -> _ByLayer:
    followers = [layer for layer in change.followers if layer.quantized]
    found = {layer.module: _settings(layer, change.everywhere) for layer in followers}
    if any(_INPUT in each for each in found.values()):  # A pooling rounds its input only for the next layer.
        found |= {layer.module: {_INPUT: None} for layer in followers if not layer.weight_bytes}
    return found


def _entries(change: ConfigChange, defaults: _ByLayer, exceptions: _ByLayer) -> Iterator[Entry]:
    """The exceptions come last and win, so the globs of the defaults may match their layers too."""
    layers = {layer.module: layer for layer in change.conversion.layers}
    quantized = {name for name, layer in layers.items() if layer.quantized}
    # A norm or a pooling is no layer until its input is quantized.
    could_be_enabled = {_WEIGHT: {*layers}, _INPUT: {*change.conversion.modules, *layers}}
    for step, later in ((defaults, exceptions), (exceptions, {})):
        groups = defaultdict(list)
        for name, settings in step.items():
            for kind, cfg in settings.items():
                groups[kind, repr(cfg)].append(name)
        for (kind, _), names in groups.items():
            cfg = step[names[0]][kind]
            overridden = {name for name, each in later.items() if {kind, _ALL} & each.keys()}
            others = (could_be_enabled[kind] if cfg else quantized) - {*names} - overridden
            quantizers = [name for name in names if layers[name].op == "quantizer"]
            modules = [name for name in names if name not in overridden and name not in quantizers]
            for glob in (*globs_of(modules, others, kind), *globs_of(quantizers, others)):
                yield Entry(glob, cfg)


def _edit_in_place(
    change: ConfigChange, override: Override, defaults: _ByLayer, exceptions: _ByLayer
) -> None:
    """Changes a written entry that would be left without a layer, and drops what that settles."""
    kind = next((each for each in (_WEIGHT, _INPUT) if override.pattern.endswith(each)), None)
    names = [name for name in override.taken if (layer := change.layers.get(name)) and layer.quantized]
    wanted = {name: defaults.get(name, {}) | exceptions.get(name, {}) for name in names}
    if not kind or not names or override.excludes or not all({kind, _ALL} & {*x} for x in wanted.values()):
        return
    everywhere = (x for conversion in change.report.conversions for x in conversion.overrides)
    if any(each.location == override.location and each.used != override.used for each in everywhere):
        return
    cfgs = {name: None if _ALL in each else each[kind] for name, each in wanted.items()}
    commonest = ast.literal_eval(Counter(map(repr, cfgs.values())).most_common(1)[0][0])
    if not rewrite_entry(change, override.location, Entry(override.pattern, commonest)):
        return
    for name, cfg in cfgs.items():
        defaults.get(name, {}).pop(kind, None)
        own = exceptions.setdefault(name, {})
        if cfg == commonest:
            own.pop(kind, None)
            if kind == _WEIGHT and not change.layers[name].input_qparams:
                own.pop(_ALL, None)
        elif _ALL not in own:
            own[kind] = cfg
