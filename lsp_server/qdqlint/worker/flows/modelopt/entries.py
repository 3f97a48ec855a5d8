"""The entries of a `quant_cfg`. Each is a glob on the names of quantizers, and the last one wins."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, partial
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any

from modelopt.torch.quantization import conversion
from modelopt.torch.quantization.nn import QuantModuleRegistry
from torch import nn

from qdqlint.report import Layer, Location, Override
from qdqlint.report.module_names import joined
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, Respelling
from qdqlint.worker.flows.in_place.patterns import Patterns
from qdqlint.worker.flows.modelopt.quantizers import INPUT, ROLES, WEIGHT, quantizers_of
from qdqlint.worker.flows.string_locations import StringLocations

_DEFAULTS = ("*", f"*{WEIGHT}", f"*{INPUT}")
_ON_QUANTIZERS = "a glob must match the whole name of a quantizer, such as `head.weight_quantizer`"


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry(ModuleOverride):
    """It selects the layers whose weight it speaks of, and those without one whose input it does."""

    quantizers: Mapping[str, str]
    """All that it matches, each with the name of its module."""
    has_cfg: bool = False
    """Without one it only switches its quantizers on or off."""

    def why_skipped(self, module: nn.Module) -> str:
        """The library skips nothing, so the script has disabled the quantizers itself."""
        return ""


def entries_of(quant_cfg: Any, model: nn.Module, call: Location | None) -> list[Entry]:
    """The strongest first, for a model that has its quantizers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The library has said that the dict form is deprecated.
        given = conversion.normalize_quant_cfg_list(quant_cfg)
    modules, places, entries = dict(model.named_modules()), _places(given, call), []
    owners = {joined(name, key): name for name, each in modules.items() for key, _ in quantizers_of(each)}
    unknown = [name for name, each in modules.items() if matrices(each) and not any(quantizers_of(each))]
    globs = {enables: Patterns(_Globs(enables), model) for enables in (False, True)}
    for each in reversed(given):
        pattern, parent = each.quantizer_name, each.parent_class and QuantModuleRegistry[each.parent_class]
        matches = partial(conversion._match_quantizer, pattern, parent_class=parent, full_model=model)
        matched = {name: owner for name, owner in owners.items() if matches(name, modules.get(name))}
        if not each.enable and pattern not in _DEFAULTS:  # It also means a router that has no quantizer.
            matched |= {joined(x, WEIGHT): x for x in unknown if fnmatch(joined(x, WEIGHT), pattern)}
        place = places[pattern].pop() if places[pattern] else None
        # Users copy the stock exclusions, most of which are for other models.
        is_meant = place and (matched or each.enable)
        is_stock = pattern in _DEFAULTS or (pattern in _stock_patterns() and not is_meant)
        layers = (x for name, x in matched.items() if WEIGHT in name or joined(x, WEIGHT) not in owners)
        said = pattern, place or call, partial(_is_among, {*matched, *layers}), not each.enable
        entry = Entry("name", *said, quantizers=matched, has_cfg=each.cfg is not None)
        if matched and is_stock:  # These scopes are never reported.
            is_default = each.enable or pattern in _DEFAULTS[1:]
            entries.append(replace(entry, scope="global" if is_default else "filter"))
        elif matched:
            entries.append(entry)
        elif not is_stock and (dead := globs[each.enable].override(pattern, None, entry.excludes)):
            entries.append(replace(entry, scope="regex", respelling=dead.respelling))
    return entries


def _places(given: Sequence[Any], call: Location | None) -> dict[str, list[Location]]:
    """A stock pattern may be in the config without being written, so other code that has it is no source."""
    strings, patterns = StringLocations(call), {each.quantizer_name for each in given}
    stock = {x: strings.up_to_the_call(x) or strings.in_yaml(x) for x in patterns & _stock_patterns()}
    return stock | {x: list(strings.anywhere(x)) for x in patterns - _stock_patterns()}


def _is_among(names: set[str], name: str, module: nn.Module) -> bool:
    return name in names


def resolved(
    described: Sequence[Override], calls: Sequence[Sequence[Entry]], layers: Sequence[Layer]
) -> list[Override]:
    """What each entry did, quantizer by quantizer. One layer may owe its config to several."""
    flat = [(order, entry) for order, entries in enumerate(calls) for entry in entries]
    modules, quantized = {x.module for x in layers}, {x.module for x in layers if x.quantized}
    rivals: dict[str, list[int]] = defaultdict(list)
    for index in sorted(range(len(flat)), key=lambda index: (-flat[index][0], index)):
        for name in flat[index][1].quantizers:
            rivals[joined(described[index].prefix, name)].append(index)

    def winner(index: int, name: str) -> int | None:
        """Of the same call, since the model may be used before the next. None if no entry enables it."""
        order, entry = flat[index]
        last, *_ = found = [each for each in rivals[name] if flat[each][0] == order]
        if all(flat[each][1].excludes for each in found):
            return None
        if flat[last][1].excludes or entry.excludes:
            return index if flat[last][1].excludes == entry.excludes else last
        return next(each for each in found if flat[each][1].has_cfg) if entry.has_cfg else index

    def outcome(index: int, override: Override) -> Override:
        if not (quantizers := flat[index][1].quantizers):
            return override
        winners = defaultdict(set)
        for name, owner in quantizers.items():
            name, owner = joined(override.prefix, name), joined(override.prefix, owner)
            winners[name if name in modules else owner].add(winner(index, name))
        taken = tuple(name for name, found in winners.items() if index in found or found == {None})
        beaten_by = None if taken else min(x for found in winners.values() for x in found if x is not None)
        if not override.excludes and len(quantized.intersection(taken)) > max(1, len(quantized) / 2):
            override = replace(override, scope="global")  # Whatever its glob, it is the default.
        return replace(override, covered=tuple(winners), taken=taken, beaten_by=beaten_by, failure=None)

    return [outcome(index, each) for index, each in enumerate(described)]


class _Globs:
    """The syntax of patterns. A `cfg` for all of a layer's quantizers would switch on that of its output."""

    def __init__(self, enables: bool) -> None:
        self._endings = (f".{WEIGHT}", f"*{WEIGHT}") if enables else (".*", "*")

    def selects(self, pattern: str, name: str, module: nn.Module) -> bool:
        return any(fnmatch(f"{name}.{role}", pattern) for role in ROLES)

    def respellings(self, pattern: str) -> Iterator[Respelling]:
        as_glob = re.sub(r"\.\*|\\d\+", "*", pattern.removeprefix("re:").strip("^$")).replace("\\", "")
        endings = ("", "_quantizer", *self._endings)
        for body, start, ending in product((pattern, as_glob), ("", "*"), endings):
            yield Respelling(re.sub(r"\*+", "*", start + body + ending), _ON_QUANTIZERS)


@cache
def _stock_patterns() -> frozenset[str]:
    """The stock configs and recipes are all made from these files."""
    files = Path(str(resources.files("modelopt_recipes"))).rglob("*.yaml")
    texts = (each.read_text(encoding="utf-8") for each in files)
    return frozenset(x for text in texts for _, x in re.findall(r"quantizer_name: *(['\"])(.*?)\1", text))
