"""Keeps a measurement from changing what the script computes afterwards."""

from __future__ import annotations

import contextlib
import logging
import random
import warnings
from collections.abc import Iterator

import torch

from qdqlint.worker.compare.tensors import same_randomness


@contextlib.contextmanager
def script_state_set_aside() -> Iterator[None]:
    """Keeps our passes from changing the script's random state or warnings, and its modes out of them."""
    state, disabled = random.getstate(), logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # torch and torchao log many of their warnings.
    try:
        with torch.inference_mode(False), torch.no_grad(), same_randomness(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)
        logging.disable(disabled)
