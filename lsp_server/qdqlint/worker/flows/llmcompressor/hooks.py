"""Wraps the step of `oneshot` that applies the recipe: the model is loaded by then, and not yet packed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from compressed_tensors import ModelCompressor
from compressed_tensors.utils import patch_attr
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.quantization import QuantizationMixin
from llmcompressor.pipelines.cache import IntermediatesCache
from llmcompressor.recipe import Recipe
from torch import nn

from qdqlint.report.crashes import summary_of
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.config_history import begin_history
from qdqlint.worker.flows.in_place.calibration import keep_from_loader, keep_inputs_of
from qdqlint.worker.flows.in_place.entry_points import postpone, reporting_first
from qdqlint.worker.flows.in_place.transforms import Untransformed, keep_untransformed
from qdqlint.worker.flows.llmcompressor.float_weights import FloatWeights, is_transform
from qdqlint.worker.flows.llmcompressor.library import LlmCompressor
from qdqlint.worker.flows.llmcompressor.locations import Locate, locator
from qdqlint.worker.flows.llmcompressor.modules import has_schemes
from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall, rules_of, step_of
from qdqlint.worker.flows.wrapping import attempt, call_paused

_TRANSFORMED = "The layers are compared with the float model after {}, and the output with the one before."
_CACHE = "Rounding the KV cache or the queries counts in the output, but no layer is charged with it."


@dataclass
class _Application:
    """A recipe that is being applied. Capturing is paused meanwhile, so inner wrappers find the run here."""

    run: Listener
    model: nn.Module
    weights: FloatWeights
    has_read_data: bool = False


class _Applications(list[_Application]):
    """Those of the run that are under way."""


def wrap_oneshot(library: ModuleType) -> None:
    wrap(Modifier, "update_event", _updating)
    capture.wrap_in_run(Modifier, "__init__", _constructing)
    wrap(IntermediatesCache, "from_dataloader", _caching)
    capture.wrap_in_run(library.Oneshot, "apply_recipe_modifiers", _applying)
    capture.wrap_in_run(ModelCompressor, "compress_model", reporting_first)


def _constructing(run: Listener, real: Any, modifier: Any, /, **fields: Any) -> None:
    real(modifier, **fields)
    begin_history(modifier)


def _applying(
    run: Listener, real: Any, oneshot: Any, calibration_dataloader: Any, recipe_stage: Any = None
) -> Any:
    model, loader, location = oneshot.model, calibration_dataloader, user_location()
    try:
        recipe = call_paused(Recipe.create_instance, oneshot.recipe, target_stage=recipe_stage)
    except Exception:  # The library now raises this as the script's own error.
        return real(oneshot, loader, recipe_stage)
    modifiers = recipe.modifiers
    locate = locator(oneshot.recipe, modifiers, location, recipe_stage)
    attempt(run, _keep_original, model, modifiers, locate)
    quantizers = {index: x for index, x in enumerate(modifiers) if isinstance(x, QuantizationMixin)}
    packs = oneshot.dataset_args.layerwise_compression
    if not quantizers or not (weights := attempt(run, FloatWeights, model, modifiers, packs)):
        return call_paused(real, oneshot, loader, recipe_stage)

    run.progress("Quantizing")
    application, under_way = _Application(run, model, weights), capture.state().part(_Applications)
    under_way.append(application)
    try:
        with patch_attr(oneshot, "recipe", recipe):
            result = call_paused(real, oneshot, loader, recipe_stage)
    finally:
        under_way.pop()
    if call := attempt(run, _call_of, application, quantizers, locate, loader):
        capture.wrap_in_run(model, "save_pretrained", partial(_saving, model))
        postpone(run, LlmCompressor(), model, call)
    return result


def _keep_original(model: nn.Module, modifiers: Sequence[Any], locate: Locate) -> None:
    """Pruning is meant to change the model, so the float model is then the pruned one."""
    transforms = {index: type(x).__name__ for index, x in enumerate(modifiers) if is_transform(x)}
    if any("Pruning" in type(each).__name__ for each in modifiers):
        capture.state().forget(model, Untransformed)
    elif transforms and not has_schemes(model) and not capture.state().fact(model, Untransformed):
        keep_untransformed(model, " and ".join(transforms.values()), locate(min(transforms), (), None))


def _call_of(done: _Application, quantizers: Mapping[int, Any], locate: Locate, loader: Any) -> RecipeCall:
    model, notes = done.model, []
    done.weights.keep_changes()
    with_schemes = {name: x for name, x in model.named_modules() if hasattr(x, "quantization_scheme")}
    if original := capture.state().fact(model, Untransformed):
        notes.append(_TRANSFORMED.format(original.name))
    if any(hasattr(module, "kv_cache") for module in with_schemes.values()):
        notes.append(_CACHE)
    try:
        if loader is not None and not done.has_read_data:
            # These are the batches that it gets if a fix makes it calibrate, and trace the model first.
            keep_from_loader(done.run, model, loader, dry_runs=1)
    except Exception as error:  # The script gets by without its data, and must do so here too.
        notes.append(f"The data set gives no inputs: {summary_of(error)}")
    return RecipeCall(
        "llmcompressor",
        locate(max(quantizers), (), None),
        user_location(),
        rules_of(quantizers, model, locate),
        changed=with_schemes.keys(),
        steps=[step_of(each, locate(index, (), None)) for index, each in quantizers.items()],
        has_dataset=loader is not None,
        is_fed=done.has_read_data,
        notes=notes,
    )


def _updating(real: Any, modifier: Any, state: Any, event: Any, **kwargs: Any) -> Any:
    for each in capture.state().part(_Applications):
        with each.run.recording():
            each.weights.before_event(modifier, event, kwargs.get("modules", ()))
    return real(modifier, state, event, **kwargs)


def _caching(real: Any, dataloader: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """The pipeline calls the blocks and never the model, so its batches are taken from the loader."""
    for each in capture.state().part(_Applications):
        each.has_read_data, dataloader = True, map(partial(keep_inputs_of, each.run, each.model), dataloader)
    return real(dataloader, *args, **kwargs)


def _saving(model: nn.Module, run: Listener, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The model cannot be copied while it is saved, and is followed again once it is unpacked."""
    if "ct_decompress_hook" not in vars(model):
        calls.do_pending_work(model)
    result = call_paused(real, *args, **kwargs)
    calls.before_next_call(model, _unpack)
    return result


def _unpack(model: nn.Module) -> None:
    """Runs the hook that the call is about to run."""
    if handle := vars(model).get("ct_decompress_hook"):
        call_paused(model._forward_pre_hooks[handle.id], model, ())
