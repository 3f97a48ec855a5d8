"""Follows transformers as it loads a model with a `BitsAndBytesConfig`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.constructions import inherit_origin
from qdqlint.worker.flows.bitsandbytes.direct_use import Followed
from qdqlint.worker.flows.bitsandbytes.library import Bitsandbytes
from qdqlint.worker.flows.bitsandbytes.modules import FloatLayer, is_layer, is_quantized, keep_float
from qdqlint.worker.flows.in_place.entry_points import reporting_first
from qdqlint.worker.flows.in_place.loading import follow_quantizer, skipped_names
from qdqlint.worker.flows.in_place.overrides import ModuleOverride
from qdqlint.worker.flows.in_place.skip_lists import exclusions_of
from qdqlint.worker.flows.in_place.transposed import is_transposed
from qdqlint.worker.flows.in_place.unknown_arguments import (
    UnknownArgument,
    recording_arguments,
    unknown_arguments,
)
from qdqlint.worker.flows.wrapping import arguments_of, call_paused, wrap_optional

_DROPPED = "`llm_int8_skip_modules` replaces the default skip list, which keeps {} in float"
_MEANT_TO_SKIP = "the skip list is `llm_int8_skip_modules`; it replaces the default one, so add {} to it"
_UNPACKED = "; a head that is tied or new is never packed, which makes the model fail when it is called"


def wrap_config(library: ModuleType) -> None:
    wrap_optional(library, "BitsAndBytesConfig.__init__", recording_arguments)


def wrap_weight_loaders(library: ModuleType) -> None:
    for name in ("Bnb4bitQuantize", "Bnb8bitQuantize"):
        wrap_optional(library, f"{name}.convert", _loading_weights)


def _wrap_quantizer(name: str, library: ModuleType) -> None:
    wrap_optional(library, f"{name}.preprocess_model", _replacing_layers)
    wrap_optional(library, f"{name}.dequantize", reporting_first)
    follow_quantizer(library, name, Bitsandbytes(), _read_config)


wrap_4bit_quantizer = partial(_wrap_quantizer, "Bnb4BitHfQuantizer")
wrap_8bit_quantizer = partial(_wrap_quantizer, "Bnb8BitHfQuantizer")


@dataclass(frozen=True)
class _Skeleton:
    """The run's fact about a quantizer: its model before the layers were replaced."""

    convertible: frozenset[str]
    default_skips: list[str]


def _replacing_layers(run: Listener, real: Any, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    before = dict(model.named_modules())
    with run.guarded():
        kinds = {name for name, x in before.items() if type(x) is nn.Linear or is_transposed(x)}
        capture.state().remember(
            quantizer, _Skeleton(frozenset(kinds), quantizer.get_modules_to_not_convert(model))
        )
    result = call_paused(real, quantizer, model, *args, **kwargs)
    for name, module in model.named_modules():
        if name in before and is_layer(module):
            inherit_origin(module, before[name])
            capture.state().remember(module, Followed())
    return result


def _loading_weights(run: Listener, real: Any, operation: Any, loaded: Any, *args: Any, **kwargs: Any) -> Any:
    with run.guarded():
        model = arguments_of(real, operation, loaded, *args, **kwargs)["model"]
        for name, value in loaded.items():
            layer = model.get_submodule(name.rpartition(".")[0])
            weight = value if isinstance(value, Tensor) else value[0]
            keep_float(layer, weight if layer.source_cls is nn.Linear else weight.T, weight.device)
    return call_paused(real, operation, loaded, *args, **kwargs)


def _read_config(
    quantizer: Any, model: nn.Module, home: Location | None
) -> tuple[list[ModuleOverride], set[str]]:
    skeleton = capture.state().fact(quantizer, _Skeleton)
    assert skeleton
    config = quantizer.quantization_config
    listed = config.llm_int8_skip_modules
    replaced = {name: module for name, module in model.named_modules() if is_layer(module)}
    by_default = skipped_names(skeleton.convertible, skeleton.default_skips)
    spared = by_default if listed is None else set()
    unasked = {
        name: _DROPPED.format(name) + _UNPACKED * (not is_quantized(replaced[name]))
        for name in by_default.intersection(replaced)
    }

    def is_offered(name: str, module: nn.Module) -> bool:
        return isinstance(module, FloatLayer) or name in spared or name in unasked

    ignored = [_advised(each, config, by_default) for each in unknown_arguments(config)]
    default = ModuleOverride("global", "", home, is_offered, unasked=unasked)
    return [*exclusions_of(listed or (), model, home), *ignored, default], spared


def _advised(argument: UnknownArgument, config: Any, by_default: set[str]) -> UnknownArgument:
    if argument.meant == "llm_int8_skip_modules":
        entries = argument.value if isinstance(argument.value, list) else []
        if lost := sorted(by_default - skipped_names(by_default, map(str, entries))):
            return replace(argument, advice=_MEANT_TO_SKIP.format(", ".join(lost)))
    other_width = "4bit" if config.load_in_8bit else "8bit" if config.load_in_4bit else None
    return (
        replace(argument, meant=None) if other_width and other_width in (argument.meant or "") else argument
    )
