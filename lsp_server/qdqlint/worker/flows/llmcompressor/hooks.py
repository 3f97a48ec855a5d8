"""Wraps the step of `oneshot` that applies the recipe: the model is loaded by then, and not yet packed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from torch import nn

from qdqlint.report import Location
from qdqlint.worker import capture
from qdqlint.worker.capture import Listener, calls
from qdqlint.worker.capture.patching import call_around
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.config_history import begin_history, history_of, key_locator
from qdqlint.worker.flows.in_place.calibration import keep_batch
from qdqlint.worker.flows.in_place.entry_points import postpone
from qdqlint.worker.flows.in_place.transforms import keep_untransformed
from qdqlint.worker.flows.wrapping import attempt, call_paused

_MOST_UNREAD_BATCHES = 512
"""As many as `oneshot` takes of a data set by default."""
_NO_INPUTS = ("labels", "loss_mask")


def wrap_modifier(library: ModuleType) -> None:
    capture.wrap_in_run(library.Modifier, "__init__", _constructing)


def wrap_oneshot(library: ModuleType) -> None:
    from compressed_tensors import ModelCompressor

    capture.wrap_in_run(library.Oneshot, "apply_recipe_modifiers", _applying)
    capture.wrap_in_run(ModelCompressor, "compress_model", _packing)


def _constructing(run: Listener, real: Any, modifier: Any, /, **fields: Any) -> None:
    real(modifier, **fields)
    begin_history(modifier)


def _applying(
    run: Listener, real: Any, oneshot: Any, calibration_dataloader: Any, recipe_stage: Any = None
) -> Any:
    from compressed_tensors.utils import patch_attr
    from llmcompressor.modifiers.quantization import QuantizationMixin
    from llmcompressor.recipe import Recipe

    model, loader, location = oneshot.model, calibration_dataloader, user_location()
    try:
        recipe = call_paused(Recipe.create_instance, oneshot.recipe, target_stage=recipe_stage)
    except Exception:  # The library now raises this as the script's own error.
        return real(oneshot, loader, recipe_stage)
    quantizers = {i: x for i, x in enumerate(recipe.modifiers) if isinstance(x, QuantizationMixin)}
    if not quantizers:
        return real(oneshot, loader, recipe_stage)

    from qdqlint.worker.flows.llmcompressor.float_weights import FloatWeights
    from qdqlint.worker.flows.llmcompressor.library import LlmCompressor
    from qdqlint.worker.flows.llmcompressor.recipe import RecipeCall, rules_of

    run.progress("Quantizing")
    locate = _locator(oneshot.recipe, recipe.modifiers, location, recipe_stage)
    packs = oneshot.dataset_args.layerwise_compression
    if not (weights := attempt(run, FloatWeights, model, recipe.modifiers, packs)):
        return real(oneshot, loader, recipe_stage)
    transforms = [type(each).__name__ for each in weights.transforms]
    if transforms:
        attempt(run, keep_untransformed, model, " and ".join(transforms), locate(0, (), None))
    reads: list[object] = []
    with _watching(run, model, weights.before_event, reads), patch_attr(oneshot, "recipe", recipe):
        result = call_paused(real, oneshot, loader, recipe_stage)

    call = RecipeCall("llmcompressor", locate(max(quantizers), (), None), location, ())
    call.transforms, call.is_calibrated = transforms, bool(reads)
    with run.guarded():
        weights.keep_changes()
        call.overrides = rules_of(quantizers, model, locate)
        with_schemes = {name: x for name, x in model.named_modules() if hasattr(x, "quantization_scheme")}
        call.changed = with_schemes.keys()
        call.attentions = [name for name, module in with_schemes.items() if hasattr(module, "kv_cache")]
        if loader is not None and not reads:
            _read_like_calibration(run, model, loader)
    capture.wrap_in_run(model, "save_pretrained", partial(_saving, model))
    postpone(run, LlmCompressor(), model, call)
    return result


def _locator(recipe: Any, modifiers: Sequence[Any], call: Location | None, stage: str | None) -> Any:
    def locate(index: int, path: tuple[str, ...], pattern: str | None) -> Location | None:
        built = history_of(modifiers[index]).built or call
        return built if pattern is None else key_locator(built)(pattern)

    return locate


@contextlib.contextmanager
def _watching(run: Listener, model: nn.Module, before_event: Any, reads: list[object]) -> Iterator[None]:
    """The pipeline calls the blocks and never the model, so its batches are taken from the loader."""
    from llmcompressor.modifiers import Modifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    def updating(real: Any, modifier: Any, state: Any, event: Any, **kwargs: Any) -> Any:
        with run.recording():
            before_event(modifier, event, kwargs.get("modules", ()))
        return real(modifier, state, event, **kwargs)

    def caching(real: Any, dataloader: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        reads.append(dataloader)
        return real(map(partial(_kept, run, model), dataloader), *args, **kwargs)

    def around(owner: type, name: str, wrapper: Callable[..., Any]) -> Any:
        real, stored = getattr(owner, name), vars(owner)[name]
        setattr(owner, name, lambda *args, **kwargs: call_around(wrapper, real, *args, **kwargs))
        stack.callback(setattr, owner, name, stored)

    with contextlib.ExitStack() as stack:
        around(Modifier, "update_event", updating)
        around(IntermediatesCache, "from_dataloader", caching)
        yield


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
