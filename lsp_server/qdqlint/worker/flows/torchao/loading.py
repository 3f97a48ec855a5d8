"""Follows `from_pretrained`, which quantizes each weight as it reads it: no whole float model ever exists."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor, nn

from qdqlint.worker.capture import Listener
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.config_history import history_of, key_locator, recording_construction
from qdqlint.worker.flows.in_place.entry_points import postpone
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, QuantizeCall
from qdqlint.worker.flows.in_place.snapshots import ModuleSnapshot, float_state
from qdqlint.worker.flows.torchao.hooks import Torchao
from qdqlint.worker.flows.torchao.overrides import overrides_of
from qdqlint.worker.flows.wrapping import arguments_of, attempt, call_paused, wrap_optional


def wrap_config(library: ModuleType) -> None:
    wrap_optional(library, "TorchAoConfig.post_init", recording_construction)


def wrap_weight_loader(library: ModuleType) -> None:
    wrap_optional(library, "TorchAoQuantize.convert", _loading_weight)


def wrap_quantizer(library: ModuleType) -> None:
    wrap_optional(library, "TorchAoHfQuantizer.postprocess_model", _loaded)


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


def _loaded(run: Listener, real: Any, quantizer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = real(quantizer, model, *args, **kwargs)
    if not quantizer.pre_quantized and (call := attempt(run, _call_of, quantizer, model)):
        postpone(run, Torchao(), model, call)
    return result


def _call_of(quantizer: Any, model: nn.Module) -> QuantizeCall:
    from transformers.quantizers.quantizers_utils import should_convert_module

    config, modules = quantizer.quantization_config, dict(model.named_modules())
    home = history_of(config).built or user_location()
    listed, locate = list(config.modules_to_not_convert or ()), key_locator(home)

    def skipped(keys: list[str]) -> set[str]:
        return {name for name in modules if not should_convert_module(f"{name}.weight", keys)}

    def exclusion(key: str) -> ModuleOverride:
        names = skipped([key])
        return ModuleOverride("name", key, locate(key), lambda name, _: name in names, excludes=True)

    kinds = (nn.Linear, nn.Embedding) if config.include_input_output_embeddings else nn.Linear
    offered = {name for name, module in modules.items() if isinstance(module, kinds)}
    return QuantizeCall(
        "transformers",
        home,
        user_location(),
        [*map(exclusion, listed), *overrides_of(config.quant_type, home, offered, is_loading=True)],
        changed={name for name, module in modules.items() if float_state(module).is_replaced},
        spared=skipped(quantizer.modules_to_not_convert) - skipped(listed),
    )
