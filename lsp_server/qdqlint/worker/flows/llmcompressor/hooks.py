"""Wraps the step of `oneshot` that applies the recipe: the model is loaded by then, and not yet packed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from compressed_tensors import ModelCompressor
from compressed_tensors.utils import patch_attr
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.quantization import QuantizationMixin
from llmcompressor.pipelines.cache import IntermediatesCache
from llmcompressor.recipe import Recipe
from torch import nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.config_history import begin_history, history_of, key_locator
from qdqlint.worker.flows.in_place.calibration import keep_batch
from qdqlint.worker.flows.in_place.entry_points import postpone
from qdqlint.worker.flows.in_place.transforms import keep_untransformed
from qdqlint.worker.flows.llmcompressor.float_weights import FloatWeights
from qdqlint.worker.flows.llmcompressor.library import LlmCompressor
from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall, rules_of
from qdqlint.worker.flows.wrapping import attempt, call_paused

_MOST_UNREAD_BATCHES = 512
"""As many as `oneshot` takes of a data set by default."""
_NO_INPUTS = ("labels", "loss_mask")


@dataclass
class _Application:
    """A recipe that is being applied. Capturing is paused meanwhile, so inner wrappers find the run here."""

    run: Listener
    model: nn.Module
    weights: FloatWeights
    has_read_data: bool = False


class _Applications(list[_Application]):
    @contextlib.contextmanager
    def during(self, application: _Application) -> Iterator[None]:
        self.append(application)
        try:
            yield
        finally:
            self.pop()


def wrap_oneshot(library: ModuleType) -> None:
    wrap(Modifier, "update_event", _updating)
    capture.wrap_in_run(Modifier, "__init__", _constructing)
    wrap(IntermediatesCache, "from_dataloader", _caching)
    capture.wrap_in_run(library.Oneshot, "apply_recipe_modifiers", _applying)
    capture.wrap_in_run(ModelCompressor, "compress_model", _packing)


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
    quantizers = {i: x for i, x in enumerate(recipe.modifiers) if isinstance(x, QuantizationMixin)}
    if not quantizers:
        return real(oneshot, loader, recipe_stage)

    run.progress("Quantizing")
    locate = _locator(oneshot.recipe, recipe.modifiers, location, recipe_stage)
    packs = oneshot.dataset_args.layerwise_compression
    if not (weights := attempt(run, FloatWeights, model, recipe.modifiers, packs)):
        return real(oneshot, loader, recipe_stage)
    transforms = [type(each).__name__ for each in weights.transforms]
    if transforms:
        attempt(run, keep_untransformed, model, " and ".join(transforms), locate(0, (), None))
    application = _Application(run, model, weights)
    with capture.state().part(_Applications).during(application), patch_attr(oneshot, "recipe", recipe):
        result = call_paused(real, oneshot, loader, recipe_stage)

    call = RecipeCall("llmcompressor", locate(max(quantizers), (), None), location, ())
    call.transforms, call.is_calibrated = transforms, application.has_read_data
    with run.guarded():
        weights.keep_changes()
        call.overrides = rules_of(quantizers, model, locate)
        with_schemes = {name: x for name, x in model.named_modules() if hasattr(x, "quantization_scheme")}
        call.changed = with_schemes.keys()
        call.attentions = [name for name, module in with_schemes.items() if hasattr(module, "kv_cache")]
        if loader is not None and not call.is_calibrated:
            _read_like_calibration(run, model, loader)
    capture.wrap_in_run(model, "save_pretrained", partial(_saving, model))
    postpone(run, LlmCompressor(), model, call)
    return result


def _locator(recipe: Any, modifiers: Sequence[Any], call: Location | None, stage: str | None) -> Any:
    def locate(index: int, path: tuple[str, ...], pattern: str | None) -> Location | None:
        built = history_of(modifiers[index]).built or call
        return built if pattern is None else key_locator(built)(pattern)

    return locate


def _updating(real: Any, modifier: Any, state: Any, event: Any, **kwargs: Any) -> Any:
    for each in capture.state().part(_Applications):
        with each.run.recording():
            each.weights.before_event(modifier, event, kwargs.get("modules", ()))
    return real(modifier, state, event, **kwargs)


def _caching(real: Any, dataloader: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """The pipeline calls the blocks and never the model, so its batches are taken from the loader."""
    for each in capture.state().part(_Applications):
        each.has_read_data, dataloader = True, map(partial(_kept, each.run, each.model), dataloader)
    return real(dataloader, *args, **kwargs)


def _kept(run: Listener, model: nn.Module, item: Any) -> Any:
    with run.recording():
        accepted = inspect.signature(type(model).forward).parameters
        inputs = {name: value for name, value in item.items() if name in accepted and name not in _NO_INPUTS}
        keep_batch(run, model, Batch((), inputs))
    return item


def _read_like_calibration(run: Listener, model: nn.Module, loader: Any) -> None:
    """For a recipe that needs no data. These are the batches that it would get if a fix made it need some."""
    generator = loader.generator
    before = None if generator is None else generator.get_state()
    next(iter(loader), None)  # The library traces the model with this one, which draws random numbers.
    for item in islice(loader, _MOST_UNREAD_BATCHES):
        _kept(run, model, item)
    if generator is not None:
        generator.set_state(before)


def _packing(run: Listener, real: Any, compressor: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Packing drops the float weights, so the conversion cannot wait any longer."""
    calls.do_pending_work(model)
    return real(compressor, model, *args, **kwargs)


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
