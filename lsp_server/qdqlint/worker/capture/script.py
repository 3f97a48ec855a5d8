"""Runs the user's script as `python` would, with edited text laid over its files."""

from __future__ import annotations

import builtins
import importlib.util
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from qdqlint.report import Failure, Location
from qdqlint.report.messages import Request
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.usercode import is_user_file, location_in, real_path

_explainers: list[Callable[[BaseException], str | None]] = []


def explain_errors(explain: Callable[[BaseException], str | None]) -> None:
    """`explain` has better words for some of a library's errors, and None for the others."""
    _explainers.append(explain)


class Script:
    def __init__(self, request: Request, before_running: Callable[[str], None]) -> None:
        self._request = request
        self._before_running = before_running
        self.path = real_path(request.script)
        self._overlay = {real_path(path): text for path, text in request.overlay.items()}
        self.sources: dict[str, str] = {}

    def run(self) -> Failure | None:
        wrap(SourceFileLoader, "get_code", self._get_code)
        try:
            self._execute()
        except SystemExit as error:
            if error.code not in (None, 0):
                if not isinstance(error.code, int):
                    print(error.code, file=sys.stderr)
                return failure_of(error)
        except BaseException as error:
            failure = failure_of(error)
            print(failure.traceback, file=sys.stderr, end="")
            return failure
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon and not _is_pooled(thread):
                thread.join()
        return None

    def _execute(self) -> None:
        request = self._request
        os.chdir(request.cwd)
        sys.path.insert(0, request.cwd if request.module else os.path.dirname(self.path))
        sys.argv = [request.script, *request.args]
        if reconfigure := getattr(sys.stdout, "reconfigure", None):
            reconfigure(line_buffering=True)

        main = ModuleType("__main__")
        main.__dict__.update(__file__=request.script, __builtins__=builtins)
        if request.module:
            spec = _main_spec(request.module)
            assert spec.origin
            main.__dict__.update(__file__=spec.origin, __spec__=spec, __package__=spec.parent)
            sys.argv[0], self.path = spec.origin, real_path(spec.origin)
        filename = str(main.__file__)
        main.__loader__ = SourceFileLoader("__main__", filename)
        code = self._compile(filename)
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], main
        exec(code, main.__dict__)

    def _get_code(self, real: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        # Bytecode caches go by whole seconds and size, so they can miss a quick edit.
        return self._compile(loader.path) if is_user_file(loader.path) else real(loader, name)

    def _compile(self, filename: str) -> CodeType:
        path = real_path(filename)
        source = self._overlay.get(path)
        if source is None:
            with open(path, "rb") as file:
                data = file.read()
            try:
                source = importlib.util.decode_source(data)
            except (SyntaxError, UnicodeError):
                return compile(data, filename, "exec", dont_inherit=True)  # Raises, in Python's own words.
        else:
            linecache.cache[filename] = (
                len(source),
                None,
                [f"{line}\n" for line in source.split("\n")],
                filename,
            )
        self.sources[path] = source
        self._before_running(source)
        return compile(source, filename, "exec", dont_inherit=True)


def _is_pooled(thread: threading.Thread) -> bool:
    """An executor's idle threads end only when the interpreter does."""
    target = getattr(thread, "_target", None) or type(thread)
    return str(getattr(target, "__module__", "")).startswith("concurrent.futures")


def _main_spec(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        return _main_spec(f"{name}.__main__")
    if not spec or not spec.origin:
        raise ModuleNotFoundError(f"No module named {name}")
    return spec


def failure_of(error: BaseException) -> Failure:
    location, first = None, None
    entry = error.__traceback__
    while entry:
        if is_user_file(entry.tb_frame.f_code.co_filename):
            location = location_in(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)
            first = first or entry
        entry = entry.tb_next
    text = "".join(traceback.format_exception(type(error), error, first))
    summary = str(error).strip().partition("\n")[0][:500]

    if isinstance(error, SyntaxError) and error.filename and is_user_file(error.filename):
        location, summary = Location(real_path(error.filename), error.lineno or 1), error.msg
    if isinstance(error, SystemExit):
        return Failure("raised", f"The script exited with {error.code!r}.", location, text)
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "torchao"):
        message = (
            f"{sys.executable} has no {error.name}. Choose the interpreter that you run this script with "
            f"(the `python` setting), or install it there: {sys.executable} -m pip install {error.name}"
        )
        return Failure("environment", message, location, text)
    if explanation := next(filter(None, (explain(error) for explain in _explainers)), None):
        return Failure("raised", explanation, location, text)
    if isinstance(error, EOFError) and "reading a line" in summary:
        summary += " (under qdqlint a script has no keyboard input)"
    return Failure("raised", f"{type(error).__name__}: {summary}".removesuffix(": "), location, text)


@cache
def load_function(reference: str) -> Callable[..., Any]:
    """`/path/file.py:function`. A file that the script has run already is not run again."""
    path, _, name = reference.rpartition(":")
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.basename(file) == os.path.basename(path):  # noqa: SIM102
            if real_path(file) == real_path(path):
                break
    else:
        spec = importlib.util.spec_from_file_location(f"_qdqlint_setting_{len(sys.modules)}", path)
        assert spec
        assert spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(os.path.dirname(path))
        spec.loader.exec_module(module)
    function: Callable[..., Any] = getattr(module, name)
    return function
