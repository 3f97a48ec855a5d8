"""Follows transformers as it loads a model with a `TorchAoConfig`."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from qdqlint.report import Location
from qdqlint.worker.capture import Listener
from qdqlint.worker.flows.config_history import key_locator, recording_construction
from qdqlint.worker.flows.in_place.loading import follow_quantizer, skipped_names
from qdqlint.worker.flows.in_place.overrides import ModuleOverride
from qdqlint.worker.flows.in_place.snapshots import ModuleSnapshot
from qdqlint.worker.flows.torchao.hooks import Torchao
from qdqlint.worker.flows.torchao.overrides import overrides_of
from qdqlint.worker.flows.wrapping import arguments_of, attempt, call_paused, wrap_optional


def wrap_config(library: ModuleType) -> None:
    wrap_optional(library, "TorchAoConfig.post_init", recording_construction)


def wrap_weight_loader(library: ModuleType) -> None:
    wrap_optional(library, "TorchAoQuantize.convert", _loading_weight)


def wrap_quantizer(library: ModuleType) -> None:
    follow_quantizer(library, "TorchAoHfQuantizer", Torchao(), _read_config)


def _loading_weight(run: Listener, real: Any, operation: Any, loaded: Any, *args: Any, **kwargs: Any) -> Any:
    snapshot = None
    with run.guarded():
        given = arguments_of(real, operation, loaded, *args, **kwargs)
        path, _, name = given["full_layer_name"].rpartition(".")
        module, value = given["model"].get_submodule(path), next(iter(loaded.values()))
        snapshot = ModuleSnapshot(module, parameters={name: value if isinstance(value, Tensor) else value[0]})
    result = call_paused(real, operation, loaded, *args, **kwargs)
    if snapshot:
        attempt(run, snapshot.keep_changes, module)
    return result


def _read_config(
    quantizer: Any, model: nn.Module, home: Location | None
) -> tuple[list[ModuleOverride], set[str]]:
    config, modules = quantizer.quantization_config, dict(model.named_modules())
    listed, locate = list(config.modules_to_not_convert or ()), key_locator(home)
    skipped = partial(skipped_names, modules, suffix=".weight")

    def exclusion(key: str) -> ModuleOverride:
        names = skipped([key])
        return ModuleOverride("name", key, locate(key), lambda name, _: name in names, excludes=True)

    kinds = (nn.Linear, nn.Embedding) if config.include_input_output_embeddings else nn.Linear
    offered = {name for name, module in modules.items() if isinstance(module, kinds)}
    overrides = [*map(exclusion, listed), *overrides_of(config.quant_type, home, offered, is_loading=True)]
    return overrides, skipped(quantizer.modules_to_not_convert) - skipped(listed)
