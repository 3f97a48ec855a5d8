"""Sees the inputs of chosen modules.

A forward hook would be pickled with the model, and compiled by TorchScript. `Module.__call__` first asks for
`_compiled_call_impl`, so a descriptor of that name on the class intercepts a call and leaves no trace.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

from qdqlint.worker.capture import listener
from qdqlint.worker.capture.patching import has
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.compare.tensors import Batch

_NAME = "_compiled_call_impl"


@dataclass(frozen=True)
class _Watcher:
    receive: Callable[[nn.Module, Batch], None]
    is_interested: Callable[[], bool]


_watchers: SideTable[_Watcher] = SideTable(copied=lambda watcher: watcher)
_preludes: SideTable[Callable[[nn.Module], None] | None] = SideTable(copied=lambda prelude: prelude)
_turns: SideTable[contextlib.AbstractContextManager[Any]] = SideTable()
"""Other threads wait for a prelude, or their calls would go unseen."""


def watch_calls(
    model: nn.Module,
    receive: Callable[[nn.Module, Batch], None],
    is_interested: Callable[[], bool] = lambda: True,
) -> None:
    """After each successful call of `model` or a copy, `receive` gets the inputs as they were before it."""
    _watchers[model] = _Watcher(receive, is_interested)
    _intercept()


def before_next_call(model: nn.Module, prelude: Callable[[nn.Module], None]) -> None:
    """`prelude` gets `model` or its copy, in time to start watching that very call."""
    _preludes[model], _turns[model] = prelude, threading.RLock()
    _intercept()


def wants_call(model: nn.Module) -> bool:
    """Announces a call that is about to be made."""
    if not listener.current() or torch._C._is_tracing():
        return False
    if turn := _turns.get(model):
        with turn:
            _play_prelude(model)
    else:
        _play_prelude(model)
    watcher = _watchers.get(model)
    return watcher is not None and watcher.is_interested()


def _play_prelude(model: nn.Module) -> None:
    if prelude := _preludes.get(model):
        _preludes[model] = None
        prelude(model)


def report_call(model: nn.Module, batch: Batch) -> None:
    """For a batch that stands for calls which could not be watched one by one."""
    if watcher := _watchers.get(model):
        watcher.receive(model, batch)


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
            if watched is not None and wants_call(watched) and (watcher := _watchers.get(watched)):
                return partial(_watched_call, compiled or module._call_impl, module, watcher)
            if _watchers.get(watched) and listener.current():
                # torch asks twice for one call, and another thread may use up our interest in between.
                unwatched = compiled or module._call_impl
        return unwatched

    def __set__(self, module: nn.Module, compiled: Callable[..., Any] | None) -> None:
        """`Module.compile` sets this, which would otherwise hide the descriptor."""
        vars(module)[_NAME] = compiled

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[_NAME]


def _watched_call(
    real: Callable[..., Any], module: nn.Module, watcher: _Watcher, /, *args: Any, **kwargs: Any
) -> Any:
    batch: Batch | None = None
    if job := listener.current():
        with job.recording():
            tensors = Batch(args, kwargs).tensors
            if tensors and not any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors):
                batch = Batch(args, kwargs, torch.get_rng_state()).cloned()
    output = real(*args, **kwargs)
    if batch:
        watcher.receive(module, batch)
    return output
