"""The one place where a wrapper of ours calls the function that it wraps.

A frame of this file on a stack tells `blame` that what went wrong below it is not the wrapper's doing.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def handed_over(real: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, since Dynamo cannot trace through a wrapper that holds a `partial`."""

    @functools.wraps(real, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs)

    return call


class RecordedCall:
    """Calls the real function for a wrapper, and keeps the outcome in case the wrapper fails."""

    def __init__(self, real: Callable[..., Any]) -> None:
        self.__wrapped__ = real
        self.__name__ = getattr(real, "__name__", "")
        self.results: list[Any] = []
        self.has_raised = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.__wrapped__(*args, **kwargs)
        except Exception as error:
            is_refused = isinstance(error, TypeError) and not _accepts(self.__wrapped__, args, kwargs)
            self.has_raised = not is_refused
            raise
        self.results = self.results or [result]
        return result


def _accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # Native code has no signature, so its verdict stands.
        pass
    return True
