"""Sees the inputs of chosen modules.

A forward hook would be pickled with the model, and compiled by TorchScript. `Module.__call__` first asks for
`_compiled_call_impl`, so a descriptor of that name on the class intercepts a call and leaves no trace.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.patching import call_around, has
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch, call_name

_NAME = "_compiled_call_impl"
_autocasts_inside: ContextVar[list[Autocast] | None] = ContextVar("autocasts_inside", default=None)
"""During a watched call, gets the autocast that the model calls its first module under."""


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


class OutputWatcher(Protocol):
    """Gets the outputs of the modules that it wants, before their `watch_calls` hears of the call."""

    def wants(self, module: nn.Module) -> bool: ...

    def receive(self, module: nn.Module, given: Batch, output: Any) -> None: ...


class _OutputWatchers(weakref.WeakSet[OutputWatcher]):
    """Those of the run."""


def watch_outputs(watcher: OutputWatcher) -> None:
    """For as long as something else keeps `watcher` alive."""
    state().part(_OutputWatchers).add(watcher)
    _intercept()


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
        if (inside := _autocasts_inside.get()) == []:
            inside.append(Autocast.now())
        compiled: Callable[..., Any] | None = vars(module).get(_NAME)
        unwatched = compiled
        # A model that `torch.compile` has wrapped is seen only through its wrapper.
        children = vars(module).get("_modules")  # TorchScript's table is no dict.
        for watched in (module, children.get("_orig_mod") if isinstance(children, dict) else None):
            is_wanted = watched is not None and wants_call(watched)
            if is_wanted and (receiver := state().fact(watched, _Receiver)):
                real = _with_output_watchers(module, compiled) or module._call_impl
                return partial(call_around, _watched_call, real, module, receiver)
            if state().fact(watched, _Receiver) and listener():
                # torch asks twice for one call, and another thread may use up our interest in between.
                unwatched = compiled or module._call_impl
        # A converted model whose inputs are not wanted is no float copy of another one.
        return unwatched if state().fact(module, _Receiver) else _with_output_watchers(module, unwatched)

    def __set__(self, module: nn.Module, compiled: Callable[..., Any] | None) -> None:
        """`Module.compile` sets this, which would otherwise hide the descriptor."""
        vars(module)[_NAME] = compiled

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[_NAME]


def _with_output_watchers(module: nn.Module, real: Callable[..., Any] | None) -> Callable[..., Any] | None:
    watchers = state().part(_OutputWatchers)
    if not watchers or not listener() or torch._C._is_tracing():
        return real
    if not (wanting := [each for each in watchers if each.wants(module)]):
        return real
    return partial(call_around, _call_with_output, real or module._call_impl, module, wanting)


def _call_with_output(
    real: Callable[..., Any], module: nn.Module, watchers: list[OutputWatcher], /, *args: Any, **kwargs: Any
) -> Any:
    batch = _as_given(module, args, kwargs)
    output = real(*args, **kwargs)
    if batch and (run := listener()):
        with run.guarded():
            for watcher in watchers:
                watcher.receive(module, batch, output)
    return output


def _watched_call(
    real: Callable[..., Any], module: nn.Module, receiver: _Receiver, /, *args: Any, **kwargs: Any
) -> Any:
    batch = _as_given(module, args, kwargs)
    inside: list[Autocast] = []
    # Accelerate and Trainer wrap `forward` in autocast, maybe after our copies of the model were made.
    token = _autocasts_inside.set(inside if "forward" in vars(module) else None)
    try:
        output = real(*args, **kwargs)
    finally:
        _autocasts_inside.reset(token)
    if batch:
        receiver.receive(module, replace(batch, autocast=inside[0]) if any(inside) else batch)
    return output


def _as_given(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch | None:
    """A copy of a call's inputs, if they hold real data."""
    if run := listener():
        with run.recording():
            batch = Batch(args, kwargs)
            if all(map(_is_real, batch.tensors)) and batch.is_data:
                return Batch(args, kwargs, torch.get_rng_state(), call_name(module), Autocast.now()).cloned()
    return None


def _is_real(tensor: Tensor) -> bool:
    """One that `vmap` or `grad` has wrapped means nothing outside of that call."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (isinstance(tensor, FakeTensor) or tensor.is_meta or is_wrapped)
