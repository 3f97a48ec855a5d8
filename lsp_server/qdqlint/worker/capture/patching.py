"""Changes a library's names at the moment of its import, before anyone else can take a reference.

Where the library differs from what we expect, that is recorded as a gap and never raised in the script.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from itertools import accumulate
from types import ModuleType
from typing import Any

from qdqlint.worker.capture import gaps
from qdqlint.worker.capture.handover import RecordedCall, handed_over
from qdqlint.worker.capture.versions import TESTED

Around = Callable[..., Any]
"""Gets the real function first, then the arguments that were meant for it."""

OPTIONAL = "optional"
"""In place of a flow, for wrappers that no result depends on."""

_LIBRARIES = (*TESTED, "transformers")
_SIGNS_OF_CHANGE = (AttributeError, ImportError, LookupError, TypeError, ValueError)
_flow: ContextVar[str | None] = ContextVar("flow", default=None)
"""The flow whose wrappers are being installed. It is set only inside `adapting`."""


class UnsupportedVersionError(Exception):
    """A library is not built the way that its adapter expects."""


@contextlib.contextmanager
def adapting(library: str, flow: str | None = None) -> Iterator[None]:
    """For code that installs wrappers. What it finds missing, now or on a later import, concerns `flow`."""
    before = _flow.set(flow)
    try:
        yield
    except Exception as error:
        gaps.record(library, "a name that it relies on has changed", flow, error)
    finally:
        _flow.reset(before)


class _Finder:
    """Sits on `sys.meta_path`, and runs the callbacks of a module right after its import."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[tuple[Callable[[ModuleType], None], str | None]]] = defaultdict(list)
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, real: Callable[[ModuleType], None], module: ModuleType) -> None:
        real(module)
        for callback, flow in self.callbacks.pop(module.__name__, ()):
            with adapting(_library_of(module), flow):
                callback(module)


_finder = _Finder()
"""One for the process, like `sys.modules`: a warm worker imports libraries before any run."""


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with the module once it is imported, or now if it is already."""
    if name in sys.modules:
        with adapting(name.partition(".")[0], _flow.get()):
            callback(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.callbacks[name].append((callback, _flow.get()))


def missing_modules() -> Iterator[gaps.Gap]:
    """Of those that we still wait for, the ones that an imported package turns out not to have."""
    for name, callbacks in list(_finder.callbacks.items()):
        library, *_ = packages = list(accumulate(name.split("."), "{}.{}".format))
        absent = next((each for each in packages if each not in sys.modules), library)
        is_package = hasattr(sys.modules.get(absent.rpartition(".")[0]), "__path__")
        if library in TESTED and absent != library and not (is_package and importlib.util.find_spec(absent)):
            flows = dict.fromkeys(flow for _, flow in callbacks if flow != OPTIONAL)
            yield from (gaps.Gap(library, f"it has no module {name}", flow) for flow in flows)


def has(owner: Any, name: str) -> bool:
    """For a name that we cannot do without: its absence is a gap."""
    if not hasattr(owner, name):
        gaps.record(_library_of(owner), f"it has no {_path(owner, name)}", _flow.get())
    return hasattr(owner, name)


def wrap(owner: Any, name: str, around: Around) -> None:
    """Replaces `owner.name` by a function that calls `around`. A missing name is recorded as a gap."""
    if not has(owner, name):
        return
    real, library, path = getattr(owner, name), _library_of(owner), _path(owner, name)
    is_dynamo_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", lambda: False)
    call = handed_over(real)

    @functools.wraps(real, updated=() if isinstance(real, type) else functools.WRAPPER_UPDATES)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if library not in _LIBRARIES:
            return around(call, *args, **kwargs)
        # Dynamo traces through here where a `forward` constructs a module, and could not follow our work.
        if library == "torch" and is_dynamo_compiling():
            return real(*args, **kwargs)
        return _with_fallback(library, path, around, real, *args, **kwargs)

    setattr(owner, name, wrapper)


def observe(owner: Any, name: str, after: Callable[..., None]) -> None:
    """Calls `after` with the same arguments. Cheaper than `wrap`, for what is called all the time."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        after(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def call_around(around: Around, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a function that has no owner to `wrap` it in, such as a callback of the user's."""
    return around(handed_over(real), *args, **kwargs)


def wrap_if_present(owner: Any, name: str, around: Around) -> None:
    """For names that only some releases have. `name` may be dotted."""
    *parents, name = name.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if hasattr(owner, name):
        wrap(owner, name, around)


def _library_of(owner: Any) -> str:
    return _path(owner, "").partition(".")[0]


def _path(owner: Any, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    cls = owner if isinstance(owner, type) else type(owner)
    return f"{cls.__module__}.{cls.__name__}.{name}"


def _with_fallback(
    library: str, path: str, around: Around, real: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Whatever becomes of `around`, the caller gets what the real function returns or raises."""
    real = RecordedCall(real)
    try:
        return around(real, *args, **kwargs)
    except _SIGNS_OF_CHANGE as error:
        if real.has_raised:
            raise
        fault = error
    # If this raises too, the call itself was wrong.
    result = real.results[0] if real.results else real(*args, **kwargs)
    gaps.record(library, f"its wrapper does not fit {path}", error=fault)
    return result
