"""Keeps the batches of a library that calibrates inside its one call, where capturing is paused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.language_models import replayable


def keep_batch(run: capture.Listener, model: nn.Module, batch: Batch) -> None:
    """Call it before the model gets the batch."""
    if (batches := capture.state().fact(model, BatchStore)) is None:
        capture.state().remember(model, batches := BatchStore())
    with run.recording():
        if kept := replayable(batch):
            batches.add(kept.cloned())
            batches.fed_at = batches.fed_at or user_location()


@contextlib.contextmanager
def keeping_calls(run: capture.Listener, model: nn.Module) -> Iterator[None]:
    """For a library that calls the model itself, or has the script do so."""

    def keep(_: nn.Module, args: Any, kwargs: Any) -> None:
        keep_batch(run, model, Batch(args, kwargs))

    with model.register_forward_pre_hook(keep, with_kwargs=True):
        yield
