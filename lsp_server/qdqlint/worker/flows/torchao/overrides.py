"""The overrides of a torchao config, and why a layer that none of them selects is still in float."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from qdqlint.report import Location, Override
from qdqlint.report.conversion import Scope
from qdqlint.worker.flows.config_history import history_of, key_locator
from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.layers import matrices
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, PlacedOverride
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.spill import weight_address
from qdqlint.worker.flows.in_place.weight_shares import notable_share

_CONV1D = "it is a transformers Conv1D, and torchao quantizes only nn.Linear; convert it to one first"
_ATTENTION = "torchao skips the projections of nn.MultiheadAttention"


@dataclass(frozen=True, eq=False)
class _TorchaoOverride(ModuleOverride):
    group_size: int | None = None
    is_loading: bool = False
    by_name: bool = True
    built: Location | None = None

    def amended(self, override: Override) -> Override:
        return replace(override, built=self.built)

    def rank(self, name: str, module: nn.Module) -> int:
        if self.scope in ("global", "filter"):
            return 6
        by_parameter = any(_matches(self.pattern, path) for path in _parameter_paths(name, module))
        if self.scope == "name":
            return 1 if by_parameter else 2
        if self.is_loading or not by_parameter:
            return 5
        return 4 if self.excludes else 3  # torchao goes on past a parameter's regex that maps to None.

    def why_skipped(self, module: nn.Module) -> str:
        shape = next(iter(matrices(module).values())).shape
        if self.group_size and shape[-1] % self.group_size:
            return f"the group size {self.group_size} does not divide its {shape[-1]} input features"
        return f"its config skipped this {' × '.join(map(str, shape))} weight; kernels need certain shapes"


def overrides_of(
    config: Any,
    location: Location | None,
    offered: Collection[str],
    is_filtered: bool = False,
    is_loading: bool = False,
    by_name: bool = True,
) -> list[ModuleOverride]:
    """`offered` are the modules that the default config, or the `filter_fn`, applies to.

    `by_name` is whether that function may go by their names.
    """
    built = history_of(config).built

    def override(scope: Scope, key: str, where: Location | None, value: Any) -> ModuleOverride:
        def selects(name: str, module: nn.Module) -> bool:
            if scope in ("global", "filter"):
                return name in offered
            return any(map(partial(_matches, key), (name, *_parameter_paths(name, module))))

        group_size = _group_size(getattr(value, "base_config", value))
        return _TorchaoOverride(
            scope, key, where, selects, value is None, group_size, is_loading, by_name, built
        )

    if not hasattr(config, "fqn_to_config"):
        return [override("filter" if is_filtered else "global", "filter_fn" * is_filtered, location, config)]
    locate = key_locator(built or location)
    return [override(_scope(key), key, locate(key), value) for key, value in config.fqn_to_config.items()]


def _group_size(config: Any) -> int | None:
    holders = config, getattr(config, "weight_granularity", None), getattr(config, "granularity", None)
    return next(filter(None, (getattr(each, "group_size", None) for each in holders)), None)


def _scope(key: str) -> Scope:
    return "global" if key == "_default" else "regex" if key.startswith("re:") else "name"


def _matches(key: str, name: str) -> bool:
    return bool(re.fullmatch(key.removeprefix("re:"), name)) if key.startswith("re:") else key == name


def _parameter_paths(name: str, module: nn.Module) -> list[str]:
    return [f"{name}.{parameter}".removeprefix(".") for parameter in matrices(module)]


def why_unselected(
    pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
) -> str | None:
    def addresses(each: LayerPair) -> set[int]:
        return {weight_address(value) for value in matrices(each.reference).values()}

    layer, module, own = pair.layer, pair.reference, addresses(pair)
    tied = next((each for each in pairs if each.layer.quantized and own & addresses(each)), None)
    if tied and layer.weight_bytes:  # Without bytes, it is a further name for a float weight.
        return (
            f"its weight was tied to that of {tied.layer.fqn}, which got a quantized copy, so the model now "
            "stores both; quantize both layers or neither"
        )
    reaching = (each.entry for each in overrides if each.relative(layer.module) is not None)
    scopes = {entry.scope for entry in reaching if not entry.excludes}
    is_idle = "filter" in scopes and not any(each.layer.quantized for each in pairs)
    if "global" not in scopes and not is_idle:
        return None
    if type(module).__name__ == "Conv1D":
        return _CONV1D
    if isinstance(module, nn.MultiheadAttention | nn.modules.linear.NonDynamicallyQuantizableLinear):
        return _ATTENTION
    if "global" in scopes and bare_weights(module):
        return _why_bare(module, pairs)
    return "`filter_fn` selects no layer at all" if is_idle and isinstance(module, nn.Linear) else None


def _why_bare(module: nn.Module, pairs: Sequence[LayerPair]) -> str | None:
    if not (share := notable_share(module, pairs)):
        return None
    return (
        f"torchao quantizes only nn.Linear unless the config names a parameter, and {type(module).__name__} "
        f"holds {share:.0%} of the model's weights as bare parameters ({', '.join(bare_weights(module))})"
    )
