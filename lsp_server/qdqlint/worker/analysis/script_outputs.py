"""Compares the outputs that the script computes anyway, which spares a large model most of our passes.

Nothing says that the script's call is the same as ours: it may run in another mode, or have changed a model.
So its figures count only once our own passes have given the same for another call from that line.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from qdqlint.worker.analysis.float_outputs import FloatOutputs
from qdqlint.worker.capture.batches import content_key
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.kept_file import Entry
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.batch_outputs import BatchOutputs
from qdqlint.worker.compare.tensors import Batch, Outputs
from qdqlint.worker.compare.tokens import Tokens

_MOST_CALLS = 64


@dataclass(frozen=True)
class _ScriptCall:
    """`caller` is equal for the calls of one model from one line."""

    caller: Hashable
    key: bytes
    batch: Batch
    outputs: Outputs


@dataclass(frozen=True)
class _ComparedCall:
    """Without a `float_caller`, the float output is from a pass of ours."""

    caller: Hashable
    float_caller: Hashable | None
    compared: BatchOutputs
    proposed: Entry | None


class ScriptOutputs:
    """Watches the quantized model, and any other of its class, which may be the script's float copy."""

    def __init__(
        self, captured: CapturedConversion, float_outputs: FloatOutputs, is_open: Callable[[], bool]
    ) -> None:
        self._float_outputs = float_outputs
        self._captured = captured
        self._is_open = is_open
        self._float: _ScriptCall | None = None
        self._quantized: _ScriptCall | None = None
        """The latest call of each, until the other has had the same batch."""
        self._calls: dict[bytes, _ComparedCall] = {}
        self._confirmed: set[tuple[Hashable, Hashable | None]] = set()
        self._is_refuted = False

    def wants(self, module: nn.Module) -> bool:
        if type(module) is not type(self._captured.quantized) or len(self._calls) >= _MOST_CALLS:
            return False
        # Other threads would run the model in the middle of our passes.
        return self._is_open() and threading.current_thread() is threading.main_thread()

    def receive(self, module: nn.Module, given: Batch, output: Any) -> None:
        batch = self._captured.replayable(given)
        if not batch or (key := content_key(batch)) in self._calls:
            return
        is_quantized = module is self._captured.quantized
        if is_quantized and self._quantized:
            self._compare(self._quantized, None)
        outputs = self._tokens(batch).compared(self._captured.compared_output(output, batch))
        waits = not (is_quantized and self._float and self._float.key == key)
        kept = {name: each.detach().clone() if waits else each.detach() for name, each in outputs.items()}
        call = _ScriptCall((id(module), module.training, user_location()), key, batch, kept)
        self._float, self._quantized = (self._float, call) if is_quantized else (call, self._quantized)
        if self._float and self._quantized and self._float.key == self._quantized.key:
            self._compare(self._quantized, self._float)
            self._float = None

    def _compare(self, call: _ScriptCall, float_call: _ScriptCall | None) -> None:
        self._quantized = None
        reference = float_call.outputs if float_call else self._float_outputs.of(call.batch, 0)
        proposed = self._float_outputs.propose(call.batch, reference) if float_call else None
        compared = BatchOutputs.of(reference, call.outputs, self._tokens(call.batch))
        self._calls[call.key] = _ComparedCall(
            call.caller, float_call and float_call.caller, compared, proposed
        )

    def _tokens(self, batch: Batch) -> Tokens:
        return Tokens(self._captured.models.signature, batch)

    def close(self) -> None:
        if self._quantized:
            self._compare(self._quantized, None)
        self._float = None

    def check(self, key: bytes, own: BatchOutputs) -> None:
        """The first call proves nothing, since a model that keeps state has none yet."""
        if not (call := self._calls.get(key)):
            return
        if not call.compared.is_like(own):
            self._is_refuted = True
        elif key != next(iter(self._calls)):
            self._confirmed |= {(call.caller, call.float_caller), (call.caller, None)}

    def confirmed(self, key: bytes) -> BatchOutputs | None:
        call = None if self._is_refuted else self._calls.get(key)
        return call.compared if call and (call.caller, call.float_caller) in self._confirmed else None

    def keep_confirmed(self) -> None:
        """Lets later runs have the outputs of the script's float model."""
        for key in filter(self.confirmed, self._calls):
            self._float_outputs.approve(self._calls[key].proposed)
