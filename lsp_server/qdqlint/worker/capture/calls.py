"""Sees the inputs of chosen modules.

A forward hook would be pickled with the model, and compiled by TorchScript. `Module.__call__` first asks for
`_compiled_call_impl`, so a descriptor of that name on the class intercepts a call and leaves no trace.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.patching import call_around, has
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.compare.tensors import Batch

_NAME = "_compiled_call_impl"


@dataclass(frozen=True)
class _Receiver:
    receive: Callable[[nn.Module, Batch], None]
    is_interested: Callable[[], bool]
    before_call: Callable[[nn.Module], None] | None


@dataclass
class _FirstCall:
    """Work to do before a model's next call. Other threads wait for it, or their calls would go unseen."""

    work: Callable[[nn.Module], None] | None
    lock: contextlib.AbstractContextManager[Any] = field(default_factory=threading.RLock)

    def for_copy(self) -> _FirstCall | None:
        return _FirstCall(self.work) if self.work else None


def watch_calls(
    model: nn.Module,
    receive: Callable[[nn.Module, Batch], None],
    is_interested: Callable[[], bool] = lambda: True,
    before_call: Callable[[nn.Module], None] | None = None,
) -> None:
    """After each successful call of `model` or a copy, `receive` gets the inputs as they were before it.

    `before_call` gets the model ahead of every call, whatever the interest, and maybe more than once.
    """
    state().remember(model, _Receiver(receive, is_interested, before_call))
    _intercept()


def before_next_call(model: nn.Module, work: Callable[[nn.Module], None]) -> None:
    """`work` gets `model` or its copy, in time to start watching that very call."""
    state().remember(model, _FirstCall(work))
    _intercept()


def wants_call(model: nn.Module) -> bool:
    """Announces a call that is about to be made."""
    if not listener() or torch._C._is_tracing():
        return False
    do_pending_work(model)
    receiver = state().fact(model, _Receiver)
    if receiver and receiver.before_call:
        receiver.before_call(model)
    return receiver is not None and receiver.is_interested()


def do_pending_work(model: nn.Module) -> None:
    """Does now what `before_next_call` was given."""
    if first := state().fact(model, _FirstCall):
        with first.lock:
            work, first.work = first.work, None
            if work:
                work(model)


def report_call(model: nn.Module, batch: Batch) -> None:
    """For a batch that stands for calls which could not be watched one by one."""
    if receiver := state().fact(model, _Receiver):
        receiver.receive(model, batch)


def _intercept() -> None:
    if isinstance(vars(nn.Module).get(_NAME), _Interceptor):
        return
    if has(nn.Module, _NAME) and has(nn.Module, "_call_impl"):
        setattr(nn.Module, _NAME, _Interceptor())


class _Interceptor:
    def __get__(self, module: nn.Module | None, owner: type) -> Callable[..., Any] | None:
        if module is None or torch.compiler.is_compiling():
            return None
        compiled: Callable[..., Any] | None = vars(module).get(_NAME)
        unwatched = compiled
        # A model that `torch.compile` has wrapped is seen only through its wrapper.
        for watched in (module, vars(module).get("_modules", {}).get("_orig_mod")):
            is_wanted = watched is not None and wants_call(watched)
            if is_wanted and (receiver := state().fact(watched, _Receiver)):
                return partial(call_around, _watched_call, compiled or module._call_impl, module, receiver)
            if state().fact(watched, _Receiver) and listener():
                # torch asks twice for one call, and another thread may use up our interest in between.
                unwatched = compiled or module._call_impl
        return unwatched

    def __set__(self, module: nn.Module, compiled: Callable[..., Any] | None) -> None:
        """`Module.compile` sets this, which would otherwise hide the descriptor."""
        vars(module)[_NAME] = compiled

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[_NAME]


def _watched_call(
    real: Callable[..., Any], module: nn.Module, receiver: _Receiver, /, *args: Any, **kwargs: Any
) -> Any:
    batch: Batch | None = None
    if run := listener():
        with run.recording():
            tensors = Batch(args, kwargs).tensors
            if tensors and not any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors):
                batch = Batch(args, kwargs, torch.get_rng_state()).cloned()
    output = real(*args, **kwargs)
    if batch:
        receiver.receive(module, batch)
    return output
