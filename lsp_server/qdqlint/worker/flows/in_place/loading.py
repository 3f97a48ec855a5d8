"""Follows `from_pretrained`, which quantizes each weight as it reads it: no whole float model ever exists."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from qdqlint.report import Location
from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.loaded_models import note_loaded
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.config_history import history_of
from qdqlint.worker.flows.in_place.entry_points import postpone
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import float_state
from qdqlint.worker.flows.wrapping import attempt, wrap_optional

ReadConfig = Callable[[Any, nn.Module, Location | None], tuple[list[ModuleOverride], Collection[str]]]
"""From the quantizer, the loaded model and the config's line, to the overrides and the spared modules."""


def follow_quantizer(owner: ModuleType, name: str, library: InPlaceLibrary, read: ReadConfig) -> None:
    """Reports what one of transformers' quantizers has loaded. The flow keeps the float weights."""
    wrap_optional(owner, f"{name}.postprocess_model", partial(_loaded, library, read))


def _loaded(
    library: InPlaceLibrary,
    read: ReadConfig,
    run: Listener,
    real: Any,
    quantizer: Any,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = real(quantizer, model, *args, **kwargs)
    if quantizer.pre_quantized:
        note_loaded(library.flow, model, user_location())
    elif call := attempt(run, _call_of, read, quantizer, model):
        postpone(run, library, model, call, "from_pretrained")
    return result


def _call_of(read: ReadConfig, quantizer: Any, model: nn.Module) -> QuantizeCall:
    home = history_of(quantizer.quantization_config).built or user_location()
    overrides, spared = read(quantizer, model, home)
    changed = {name for name, module in model.named_modules() if float_state(module).is_replaced}
    return QuantizeCall("transformers", home, user_location(), overrides, changed, spared)


def skipped_names(names: Iterable[str], keys: Iterable[str], suffix: str = "") -> set[str]:
    """Those that a skip list selects. A quantizer that asks by the parameter's name adds a `suffix`."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    keys = list(keys)
    return {name for name in names if not should_convert_module(name + suffix, keys)}
