"""Wraps the step of `oneshot` that applies the recipe: the model is loaded by then, and not yet packed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from qdqlint.report.crashes import summary_of
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.config_history import begin_history, history_of, key_locator
from qdqlint.worker.flows.in_place.calibration import keep_batch
from qdqlint.worker.flows.in_place.entry_points import postpone
from qdqlint.worker.flows.in_place.transforms import Untransformed, keep_untransformed
from qdqlint.worker.flows.llmcompressor.float_weights import FloatWeights, is_transform
from qdqlint.worker.flows.llmcompressor.library import LlmCompressor
from qdqlint.worker.flows.llmcompressor.modules import has_schemes
from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall, rules_of
from qdqlint.worker.flows.llmcompressor.recipe_text import Locate, locator
from qdqlint.worker.flows.llmcompressor.steps import step_of
from qdqlint.worker.flows.wrapping import attempt, call_paused

_MOST_UNREAD_BATCHES = 512
"""As many as `oneshot` takes of a data set by default."""
_NO_INPUTS = ("labels", "loss_mask")
_TRANSFORMED = "The layers are compared with the float model after {}, and the output with the one before."
_CACHE = (
    "Rounding inside attention, as of the KV cache, counts in the output, but no layer is charged with it."
)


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
    modifiers = recipe.modifiers
    locate = _locator(oneshot.recipe, modifiers, location, recipe_stage)
    attempt(run, _keep_original, model, modifiers, locate)
    quantizers = {index: x for index, x in enumerate(modifiers) if isinstance(x, QuantizationMixin)}
    packs = oneshot.dataset_args.layerwise_compression
    if not quantizers or not (weights := attempt(run, FloatWeights, model, modifiers, packs)):
        return call_paused(real, oneshot, loader, recipe_stage)

    run.progress("Quantizing")
    application = _Application(run, model, weights)
    with capture.state().part(_Applications).during(application), patch_attr(oneshot, "recipe", recipe):
        result = call_paused(real, oneshot, loader, recipe_stage)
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
            _read_like_calibration(done.run, model, loader)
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
        is_calibrated=done.has_read_data,
        notes=notes,
    )


def _locator(recipe: Any, modifiers: Sequence[Any], call: Location | None, stage: str | None) -> Locate:
    if isinstance(recipe, str):
        return locator(recipe, call, stage)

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
