"""What a flow saw of one conversion."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from qdqlint.report import Conversion
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.repairs import AppliedRepairs, Repairable
from qdqlint.worker.compare.model_pair import ModelPair
from qdqlint.worker.compare.tensors import Batch


@dataclass(frozen=True)
class CapturedConversion:
    """What a flow hands to the run when the script has converted a model."""

    description: Conversion
    """Described, but not yet measured."""
    models: ModelPair
    quantized: nn.Module
    """The quantized model that the script goes on with."""
    runnable: Callable[[], tuple[Any, Any]]
    """The float and the quantized model, for the user's metric."""
    calibration: BatchStore = field(default_factory=BatchStore)
    examples: Sequence[Batch] = ()
    given: Sequence[Batch] = ()
    """Inputs that the caller chose, to be used in place of all others."""
    fake_quantized: Callable[[Batch], Any] | None = None
    """Under QAT, runs a frozen copy of the model that was trained, with its observers off."""
    replayable: Callable[[Batch], Batch | None] = field(default=lambda batch: batch)
    """A call of `quantized` in a form that can be run again, if it has one."""
    compared_output: Callable[[Any, Batch], Any] = field(default=lambda output, batch: output)
    """What `quantized` returned for a batch, in the form that `models` give it."""
    as_saved: Callable[[], nn.Module] | None = None
    """The model whose state dict has the saved size, for a library that packs only as it saves."""
    repairable: Repairable | None = None
    repaired: AppliedRepairs | None = None
    engine: str = field(default_factory=lambda: str(torch.backends.quantized.engine))

    @contextlib.contextmanager
    def on_its_engine(self) -> Iterator[None]:
        """A script may go on to another engine, whose kernels a copy of this model would then get."""
        quantized: Any = torch.backends.quantized
        current, quantized.engine = quantized.engine, self.engine
        try:
            yield
        finally:
            quantized.engine = current
