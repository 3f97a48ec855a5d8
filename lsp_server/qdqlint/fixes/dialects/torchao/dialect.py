"""Writes a new default into the user's config, and exceptions as entries of one `FqnToConfig`."""

from __future__ import annotations

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.torchao.call_edit import CallEdit
from qdqlint.fixes.dialects.torchao.configs import config_for
from qdqlint.report import Conversion, Layer, Location, Override
from qdqlint.report.layer import FLOAT


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return True


def write(change: ConfigChange) -> None:
    calls: dict[Location | None, CallEdit] = {}

    def call_for(layer: Layer) -> tuple[CallEdit, Override]:
        if not (override := change.override_of(layer)):
            raise NotEditableError(f"no call of quantize_ selects {layer.fqn}")
        if override.used not in calls:
            calls[override.used] = CallEdit(change, override)
        return calls[override.used], override

    for key in change.everywhere[-1:]:
        for layer in change.followers:
            call, override = call_for(layer)
            if layer.candidate(key):
                call.followers[_name(layer, override)] = config_for(change, layer, key, override)
            elif layer.quantized or (layer.left_in_float and layer.fqn in override.covered):
                # It keeps the old default, even if that skipped it: the new one might suit its shape.
                call.followers[_name(layer, override)] = None
    for layer, keys in change.swaps:
        call, override = call_for(layer)
        key = FLOAT if FLOAT in keys else keys[-1]
        candidate, config = layer.candidate(key), config_for(change, layer, key, override)
        for parameter in (candidate and candidate.parameters) or [None]:
            call.exceptions[_name(layer, override, parameter)] = config
        call.setup = call.setup or (candidate.setup if candidate else None)
    for call in calls.values():
        if call.changes_a_layer:
            call.write()


def _name(layer: Layer, override: Override, parameter: str | None = None) -> str:
    name = override.relative(layer.module)
    # Under a module's name, transformers would quantize the bias too.
    if parameter or override.dialect == "transformers":
        name = f"{name}.{parameter or 'weight'}".removeprefix(".")
    return name
