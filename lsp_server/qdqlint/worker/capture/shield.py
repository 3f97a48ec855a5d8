"""Keeps our own work and the user's code apart: their state, and their errors."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator

import torch

from qdqlint.worker.compare.tensors import same_randomness


class UserCodeError(Exception):
    """What the user gave cannot be measured: a function that the settings name, or the model."""


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Keeps our passes from changing the script's random state or warnings, and its modes out of them."""
    state = random.getstate()
    try:
        with torch.inference_mode(False), torch.no_grad(), same_randomness(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def running_setting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserCodeError(f"The `{name}` setting failed: {type(error).__name__}: {error}") from error
