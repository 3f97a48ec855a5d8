"""Restates a fix for each call that quantized a submodule, whose config knows the layers by shorter names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from qdqlint.report import Conversion, Location
from qdqlint.rules.fix_types import SetConfig


def by_call(fix: SetConfig, conversion: Conversion) -> Iterator[tuple[SetConfig, Conversion]]:
    if not any(each.prefix for each in conversion.overrides):
        yield fix, conversion
        return
    for used in dict.fromkeys(each.used for each in conversion.overrides):
        own_fix, own = _for_call(fix, conversion, used)
        if own_fix.layers or own_fix.everywhere:
            yield own_fix, own


def _for_call(fix: SetConfig, conversion: Conversion, used: Location | None) -> tuple[SetConfig, Conversion]:
    """A call in a loop has several submodules, and one layer stands for those of its name."""
    assert conversion.config
    by_prefix = {each.prefix: each for each in conversion.overrides if each.used == used}.values()

    def relative(names: Iterable[str]) -> dict[str, str]:
        return {name: each.relative(name) for name in names for each in by_prefix if each.reaches(name)}

    names = relative(layer.fqn for layer in conversion.layers)
    modules = relative([*conversion.modules, *(layer.module for layer in conversion.layers)])
    inside = (layer for layer in conversion.layers if layer.fqn in names)
    layers = {names[x.fqn]: replace(x, fqn=names[x.fqn], module=modules[x.module]) for x in inside}
    own = replace(
        conversion,
        layers=tuple(layers.values()),
        modules=tuple(dict.fromkeys(modules.values())),
        overrides=tuple(replace(x, taken=(*relative(x.taken).values(),)) for x in conversion.overrides),
        config=replace(conversion.config, used=used),
    )
    swaps = {names[name]: keys for name, keys in fix.layers.items() if name in names}
    return replace(fix, layers=swaps, positions={}), own
