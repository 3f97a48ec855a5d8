"""Keyword arguments that a config takes without a word, and never reads."""

from __future__ import annotations

import ast
import contextlib
import difflib
import inspect
import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qdqlint.report import Location, Override
from qdqlint.worker import capture
from qdqlint.worker.flows.config_history import begin_history, history_of, key_locator
from qdqlint.worker.flows.in_place.overrides import ModuleOverride

_LIKENESS = 0.68


@dataclass(frozen=True, eq=False)
class UnknownArgument(ModuleOverride):
    value: Any = None
    meant: str | None = None
    """The parameter with a similar name, unless the call has that too."""
    advice: str | None = None
    """Stands in place of a fix, where the new name alone would do harm."""

    def amended(self, override: Override) -> Override:
        return replace(override, respelled=None if self.advice else self.meant, failure=self.advice)


class _UnknownArguments(list[UnknownArgument]):
    """The run's fact about a config."""


def recording_arguments(
    run: capture.Listener, real: Any, config: object, /, *args: Any, **kwargs: Any
) -> None:
    """A wrapper for the `__init__` of a config."""
    begin_history(config)
    real(config, *args, **kwargs)
    with run.guarded():
        capture.state().remember(config, _unknown(real, config, len(args), kwargs))


def unknown_arguments(config: object) -> list[UnknownArgument]:
    return capture.state().fact(config, _UnknownArguments) or []


def _unknown(
    init: Callable[..., None], config: object, positional: int, given: Mapping[str, Any]
) -> _UnknownArguments:
    parameters, found = list(inspect.signature(init).parameters)[1:], _UnknownArguments()
    # A config that was made from another's dict gets that one's attributes too.
    for name in (each for each in given if each not in parameters and each not in vars(config)):
        nearest = next(iter(difflib.get_close_matches(name, parameters, n=1, cutoff=_LIKENESS)), None)
        meant = None if nearest in (*parameters[:positional], *given) else nearest
        location = _line_of(name, history_of(config).built)
        found.append(UnknownArgument("argument", name, location, lambda *_: False, False, given[name], meant))
    return found


def _line_of(name: str, call: Location | None) -> Location | None:
    """That of the keyword in the call, or else of the key in a dict."""
    if call and call.call_end:
        lines = range(call.line, call.call_end[0] + 1)
        with contextlib.suppress(SyntaxError, ValueError):  # The file may have changed since.
            for node in ast.walk(ast.parse("".join(linecache.getlines(call.path)))):
                if isinstance(node, ast.keyword) and node.arg == name and node.lineno in lines:
                    return Location(call.path, node.lineno)
    return key_locator(call)(name)
