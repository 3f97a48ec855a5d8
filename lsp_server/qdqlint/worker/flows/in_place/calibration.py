"""The calibration of a library that does it inside its one call, where capturing is paused."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import nn

from qdqlint.report import Calibration, Layer, QParams
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch, call_name
from qdqlint.worker.flows.in_place.input_channels import summing_inputs
from qdqlint.worker.flows.in_place.language_models import replayable
from qdqlint.worker.flows.in_place.overrides import QuantizeCall

FIXED_RANGE = "fixed range"
"""The `observer` of a static input whose range the config gives."""
_NO_INPUTS = ("labels", "loss_mask")
_MOST_UNREAD_BATCHES = 512


def keep_batch(run: capture.Listener, model: nn.Module, batch: Batch) -> None:
    """Call it before the model gets the batch."""
    if (batches := capture.state().fact(model, BatchStore)) is None:
        capture.state().remember(model, batches := BatchStore())
    with run.recording():
        if kept := replayable(batch):
            batches.add(kept.cloned())
            batches.fed_at = batches.fed_at or user_location()


def keep_inputs_of(run: capture.Listener, model: nn.Module, item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keeps the keys of a loader's item that the model takes as inputs, and returns the item."""
    with run.recording():
        accepted = inspect.signature(type(model).forward).parameters
        inputs = {name: value for name, value in item.items() if name in accepted and name not in _NO_INPUTS}
        keep_batch(run, model, Batch((), inputs))
    return item


def keep_from_loader(run: capture.Listener, model: nn.Module, loader: Any, dry_runs: int = 0) -> None:
    """Reads a `DataLoader` that the library has left unread, and puts its generator back as it was.

    `dry_runs` says how often the library would begin it before it calibrates, which changes a shuffle.
    """
    generator = loader.generator
    before = None if generator is None else generator.get_state()
    for _ in range(dry_runs):
        next(iter(loader), None)
    for item in islice(loader, _MOST_UNREAD_BATCHES):
        keep_inputs_of(run, model, item)
    if generator is not None:
        generator.set_state(before)


@contextlib.contextmanager
def watching_calibration(run: capture.Listener, model: nn.Module, call: QuantizeCall) -> Iterator[None]:
    """For a library that calls the model itself, or has the script do so."""

    def keep(_: nn.Module, args: Any, kwargs: Any) -> None:
        keep_batch(run, model, Batch(args, kwargs, seen_within=call_name(model), autocast=Autocast.now()))

    hook = model.register_forward_pre_hook(keep, with_kwargs=True)
    with hook, summing_inputs(run, model, call.input_channels):
        yield


def calibrated_inputs(layers: Sequence[Layer]) -> dict[str, QParams]:
    """By layer, the inputs whose range has to come from data."""
    inputs = ((layer.fqn, each) for layer in layers for each in layer.input_qparams)
    return {name: each for name, each in inputs if not each.dynamic and each.observer != FIXED_RANGE}


def described(
    layers: Sequence[Layer], batches: BatchStore, fits_weights: bool, is_fed: bool
) -> Calibration | None:
    """`fits_weights` says whether an algorithm fits weights to inputs, and `is_fed` whether it got any."""
    static = calibrated_inputs(layers)
    names = tuple(static) or tuple(x.fqn for x in layers if fits_weights and x.quantized)
    found = Calibration(batches.count, batches.samples, len(names), location=batches.fed_at)
    if not names:
        return found if batches.count else None
    if not is_fed:
        return replace(found, fault="no data", affected=names)
    broken = tuple(name for name, each in static.items() if not math.isfinite(each.scale or 0.0))
    if broken or not batches.all_finite:
        return replace(found, fault="not finite", affected=broken or names)
    is_constant = batches.count and batches.all_constant
    return replace(found, fault="constant", affected=names) if is_constant else found
