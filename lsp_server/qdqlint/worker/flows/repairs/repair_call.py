"""One call of a function that repairs a model. Both take their steps and their batches alike."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from qdqlint.report import repairs as keys
from qdqlint.worker import capture
from qdqlint.worker.capture.listening import detached
from qdqlint.worker.capture.repairs import AppliedRepairs, Row, rows_of
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.tensors import Batch

RAISES_FOR_THE_SCRIPT = True

_KEYS = {
    "equalize": keys.EQUALIZE,
    "equalize_modules": keys.EQUALIZE,
    "smooth": keys.SMOOTH,
    "smooth_modules": keys.SMOOTH,
    "tune_weight_range": keys.WEIGHT_RANGES,
    "round_weights": keys.ROUNDING,
    "correct_bias": keys.BIASES,
    "tune_activation_ranges": keys.ACTIVATION_RANGES,
}
_STAGES = ("first", "each_layer")


class RepairCall:
    """The user may have changed the function, so only the order of its leading parameters is relied on."""

    def __init__(self, real: Callable[..., Any], bound: inspect.BoundArguments, batches_at: int) -> None:
        self._real, self._bound = real, bound
        self._batches_name = list(bound.arguments)[batches_at]
        self.model: nn.Module = next(iter(bound.arguments.values()))
        self.arguments = list(bound.arguments.values())
        self._fitted: set[Row] = set()
        self._own_s = 0.0

    @staticmethod
    def of(real: Callable[..., Any], args: Any, kwargs: Any, batches_at: int) -> RepairCall | None:
        """None for a call that the function is going to reject."""
        try:
            bound = inspect.signature(real).bind(*args, **kwargs)
        except TypeError:
            return None
        given = list(bound.arguments.values())
        stages = (bound.arguments.get(name, ()) for name in _STAGES)
        if len(given) <= batches_at or not all(isinstance(x, Iterable) for x in (given[batches_at], *stages)):
            return None
        return RepairCall(real, bound, batches_at) if isinstance(given[0], nn.Module) else None

    def make(self, run: capture.Listener, keep_floats: Callable[[Any], bool | None]) -> Any:
        """`keep_floats` is called once the steps that keep the float function are done.

        It gets what those steps got as their model, or None if there are none. It may return False,
        to say that they have changed nothing.
        """
        idle: set[str] = set()

        def after_first(model: Any, *_: Any) -> None:
            started_at = time.perf_counter()
            with run.guarded():
                if keep_floats(model) is False:
                    idle.update(filter(None, map(_key_of, arguments.get("first", ()))))
            self._own_s += time.perf_counter() - started_at

        run.progress("Repairing")
        arguments = self._bound.arguments
        arguments.update({name: list(arguments[name]) for name in _STAGES if name in arguments})
        applied = [_key_of(step) for name in _STAGES for step in arguments.get(name, ())]
        if set(applied) - {keys.EQUALIZE}:  # That one takes its factors from the weights alone.
            arguments[self._batches_name] = self._watched(run, arguments[self._batches_name])
        if arguments.get("first"):
            arguments["first"].append(after_first)
        else:
            after_first(None)
        self._own_s, started_at = 0.0, time.perf_counter()
        with detached():
            result = self._real(*self._bound.args, **self._bound.kwargs)
        time_s = time.perf_counter() - started_at - self._own_s
        earlier = capture.state().fact(self.model, AppliedRepairs) or AppliedRepairs()
        now = AppliedRepairs(
            frozenset(filter(None, applied)),
            user_location(),
            time_s,
            frozenset(self._fitted),
            frozenset(idle),
        )
        capture.state().remember(self.model, earlier.then(now))
        run.progress("Running the script")
        return result

    def _watched(self, run: capture.Listener, batches: Iterable[Any]) -> Iterable[Any]:
        def note(item: Any) -> None:
            with run.recording():
                rows = rows_of(Batch.of(item))
                self._fitted.update(rows[: self._bound.arguments.get("rows")])

        if not isinstance(batches, list | tuple | Tensor):
            return _Watched(batches, note)
        for item in batches:
            note(item)
        return batches


class _Watched:
    """Batches that are seen as the repair reads them, since they may not come a second time."""

    def __init__(self, batches: Iterable[Any], note: Callable[[Any], None]) -> None:
        self._batches, self._note = batches, note

    def __iter__(self) -> Iterator[Any]:
        for item in self._batches:
            self._note(item)
            yield item


def _key_of(step: Any) -> str | None:
    return _KEYS.get(getattr(getattr(step, "func", step), "__name__", ""))
