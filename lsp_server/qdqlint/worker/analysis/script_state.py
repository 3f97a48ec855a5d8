"""Keeps a measurement from changing what the script computes afterwards."""

from __future__ import annotations

import contextlib
import logging
import random
import warnings
from collections.abc import Iterator

import torch

from qdqlint.worker.compare.autocast import autocast_off
from qdqlint.worker.compare.tensors import same_randomness


@contextlib.contextmanager
def script_state_set_aside() -> Iterator[None]:
    """Keeps our passes from changing the script's random state or warnings, and its modes out of them."""
    state, disabled = random.getstate(), logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # torch and torchao log many of their warnings.
    try:
        with torch.inference_mode(False), torch.no_grad(), same_randomness(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with _any_op_allowed(), autocast_off():
                yield
    finally:
        random.setstate(state)
        logging.disable(disabled)


@contextlib.contextmanager
def _any_op_allowed() -> Iterator[None]:
    """A script that demands deterministic ops keeps them, but our passes need some that have no such form."""
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if is_strict := torch.are_deterministic_algorithms_enabled() and not only_warns:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        if is_strict:
            torch.use_deterministic_algorithms(True)
