"""Wraps `quantize_`, `from_pretrained` and `generate`.

Nothing marks the end of a quantization: a script may call `quantize_` several times, on the model or on its
parts. So the calls add up to one conversion, which is reported when the model is next used.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.capture import calls
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import inherit_origin
from qdqlint.worker.capture.patching import call_around, when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import is_user_file, stack, user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.torchao import language
from qdqlint.worker.flows.torchao.originals import Snapshot, is_fake_quantized, original_of, setting_aside
from qdqlint.worker.flows.torchao.overrides import Applied
from qdqlint.worker.flows.torchao.steps import Rule, Step, built_at, line_of, rules_of
from qdqlint.worker.flows.torchao.subject import conversion_of

_MOST_PREPARED_BATCHES = 64
"""They only serve as inputs to compare on, so a long training need not be kept."""

_steps: SideTable[tuple[Step, ...]] = SideTable(copied=lambda steps: steps)
_seen: SideTable[BatchStore] = SideTable(copied=BatchStore.snapshot)


def install() -> None:
    when_imported("torchao.quantization.quant_api", _wrap_torchao)
    for module, function, around in (
        ("utils.quantization_config", "TorchAoConfig.post_init", _constructing),
        ("integrations.torchao", "TorchAoQuantize.convert", _loading_weight),
        ("quantizers.quantizer_torchao", "TorchAoHfQuantizer.postprocess_model", _loaded),
        ("generation.utils", "GenerationMixin.generate", _generating),
    ):
        when_imported(f"transformers.{module}", partial(wrap_if_present, name=function, around=around))


def _wrap_torchao(module: ModuleType) -> None:
    wrap(module, "quantize_", partial(_quantizing, module._is_linear))
    wrap_if_present(module, "FqnToConfig.__post_init__", _constructing)


def _constructing(real: Callable[..., Any], config: Any) -> Any:
    if capture.listener():
        built_at[config] = user_location()
    return real(config)


def _quantizing(
    is_linear: Callable[..., bool], real: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    listener = capture.listener()
    try:
        call = inspect.signature(real).bind(*args, **kwargs)
    except TypeError:
        return real(*args, **kwargs)
    model, config, chooser = (call.arguments.get(name) for name in ("model", "config", "filter_fn"))
    if not listener or not isinstance(model, nn.Module) or any(each.is_meta for each in model.parameters()):
        return real(*args, **kwargs)

    listener.progress("Quantizing")
    before = dict(model.named_modules())
    snapshots = {name: Snapshot(module) for name, module in before.items()}
    is_filtered = chooser not in (None, is_linear)
    offered = set() if is_filtered else {name for name, module in before.items() if is_linear(module)}
    if is_filtered and chooser is not None:
        call.arguments["filter_fn"] = partial(call_around, _choosing, chooser, offered)
    with capture.paused(), setting_aside(snapshots.values(), listener.guarded):
        result = real(*call.args, **call.kwargs)

    step = None
    with listener.guarded():
        after = {name: module for name, module in model.named_modules() if name in before}
        swapped = [name for name in after if after[name] is not before[name]]
        for name in swapped:
            inherit_origin(after[name], before[name])
        if _is_preparation(config) or any(is_fake_quantized(after[name]) for name in swapped):
            _watch_preparation(model)
            return result
        quantized = {name for name in after if snapshots[name].remember_in(after[name])}
        if swapped and not quantized:  # Fake quantization is taken out, and a real config may follow.
            return result
        here = user_location()
        step = Step("quantize_", here, here, rules_of(config, here, is_filtered), offered, quantized)
        if any(is_fake_quantized(before[name]) for name in swapped):
            step.dialect = "qat"
        elif any("Observed" in type(before[name]).__name__ for name in swapped):
            step.dialect = "rescaling"
    if step:
        _postpone(listener, model, step)
    return result


def _choosing(chooser: Callable[..., Any], chosen: set[str], module: nn.Module, name: str) -> Any:
    if answer := chooser(module, name):
        chosen.add(name)
    return answer


def _is_preparation(config: Any) -> bool:
    configs = config.fqn_to_config.values() if hasattr(config, "fqn_to_config") else [config]
    steps = [getattr(each, "step", "") for each in configs]
    return any(str(getattr(step, "value", step)).startswith("prepare") for step in steps)


def _watch_preparation(model: nn.Module) -> None:
    def receive(module: nn.Module, batch: Batch) -> None:
        if (seen := _seen.get(module)) is not None and (listener := capture.listener()):
            with listener.recording():
                if kept := language.replayable(batch):
                    seen.add(kept)

    for owner in _owners(model):
        if _seen.get(owner) is None:
            _seen[owner] = seen = BatchStore()
            calls.watch_calls(owner, receive, partial(_has_room, seen))


def _has_room(seen: BatchStore) -> bool:
    return seen.count < _MOST_PREPARED_BATCHES


def _owners(module: nn.Module) -> list[nn.Module]:
    """The module and the models in the script's variables that contain it, the largest first."""
    if hasattr(module, "generate"):
        return [module]
    frames = (frame for frame in stack(sys._getframe()) if is_user_file(frame.f_code.co_filename))
    values = [value for frame in frames for value in frame.f_locals.values()]
    models = {id(each): each for each in (*values, module) if issubclass(type(each), nn.Module)}
    owners = (each for each in models.values() if any(inner is module for inner in each.modules()))
    return sorted(owners, key=lambda each: -len(list(each.modules())))


def _postpone(listener: capture.Listener, model: nn.Module, step: Step) -> None:
    _steps[model] = (*(_steps.get(model) or ()), step)
    owners = _owners(model)
    for owner in owners:
        calls.before_next_call(owner, _report)
    listener.postpone(partial(_report, next((each for each in owners if _seen.get(each)), owners[0])))
    listener.progress("Running the script")


def _report(root: nn.Module) -> None:
    listener = capture.listener()
    steps = [
        Applied(step, name) for name, module in root.named_modules() for step in _steps.get(module) or ()
    ]
    if not listener or all(applied.step.is_reported for applied in steps):
        return
    for applied in steps:
        applied.step.is_reported = True
    captured = None
    with listener.guarded():
        steps.sort(key=lambda applied: applied.step.order)
        captured = conversion_of(root, steps, (_seen.get(root) or BatchStore()).snapshot())
    if captured:
        listener.converted(captured)


def _loading_weight(real: Callable[..., Any], operation: Any, loaded: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers quantizes each weight as it reads it, so no whole float model ever exists."""
    listener, snapshot = capture.listener(), None
    if not listener:
        return real(operation, loaded, *args, **kwargs)
    with listener.guarded():
        given = inspect.signature(real).bind(operation, loaded, *args, **kwargs).arguments
        path, _, name = given["full_layer_name"].rpartition(".")
        module, value = given["model"].get_submodule(path), next(iter(loaded.values()))
        snapshot = Snapshot(module, {name: value if isinstance(value, Tensor) else value[0]})
    with capture.paused():
        result = real(operation, loaded, *args, **kwargs)
    if snapshot:
        with listener.guarded():
            snapshot.remember_in(module)
    return result


def _loaded(real: Callable[..., Any], quantizer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = real(quantizer, model, *args, **kwargs)
    listener, step = capture.listener(), None
    if listener and not quantizer.pre_quantized:
        with listener.guarded():
            step = _loading_step(quantizer, model)
        if step:
            _postpone(listener, model, step)
    return result


def _loading_step(quantizer: Any, model: nn.Module) -> Step:
    from transformers.quantizers.quantizers_utils import should_convert_module

    config, modules = quantizer.quantization_config, dict(model.named_modules())
    home = built_at.get(config) or user_location()

    def skipped(keys: list[str]) -> set[str]:
        return {name for name in modules if not should_convert_module(f"{name}.weight", keys)}

    listed = list(config.modules_to_not_convert or ())
    exclusions = [Rule("name", key, line_of(key, home), True, skipped=skipped([key])) for key in listed]
    kinds = (nn.Linear, nn.Embedding) if config.include_input_output_embeddings else nn.Linear
    return Step(
        "transformers",
        home,
        user_location(),
        [*exclusions, *rules_of(config.quant_type, home)],
        offered={name for name, module in modules.items() if isinstance(module, kinds)},
        quantized={name for name, module in modules.items() if original_of(module).is_replaced},
        spared=skipped(quantizer.modules_to_not_convert) - skipped(listed),
    )


def _generating(real: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener or not calls.wants_call(model):
        return real(model, *args, **kwargs)
    with capture.paused():  # Its steps share a cache, so none can be run again by itself.
        result = real(model, *args, **kwargs)
    batch = None
    with listener.guarded():
        batch = language.teacher_forced(model, args[0] if args else kwargs.get("inputs"), kwargs, result)
    if batch:
        calls.report_call(model, batch)
    return result
