"""Runs the user's script as `python` would, with edited text laid over its files."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from qdqlint.report import Failure
from qdqlint.report.messages import Request
from qdqlint.report.size_limits import MOST_SOURCE_BYTES, too_large
from qdqlint.worker.capture.failures import failure_of
from qdqlint.worker.capture.new_modules import NewModuleFinder
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.usercode import is_project_file, module_files, real_path

RAISES_FOR_THE_SCRIPT = True


class UserScript:
    """Runs the script as `__main__`, and keeps the text of each user file that ran in `sources`."""

    def __init__(
        self,
        request: Request,
        before_running: Callable[[str, str], None],
        explain: Callable[[Failure, BaseException], Failure],
    ) -> None:
        """`before_running` gets the path and the text of each user file. `explain` may reword a failure."""
        self._request = request
        self._explain = explain
        self._before_running = before_running
        self.path = real_path(request.script)
        self._edited_sources = {real_path(path): text for path, text in request.edited_sources.items()}
        self.sources: dict[str, str] = {}
        self.thread_failure: Failure | None = None
        """The first that ended a thread other than the main one."""

    def run(self) -> Failure | None:
        """Returns only in the process that called it, however the script forks."""
        real_path.cache_clear()  # So that each link that leads to a user file is seen being followed.
        wrap(SourceFileLoader, "get_code", self._get_code)
        NewModuleFinder(self._edited_sources).install()
        wrap(threading, "excepthook", self._note_thread_failure)
        pid, recursion_limit = os.getpid(), sys.getrecursionlimit()
        error: BaseException | None = None
        try:
            self._execute()
        except BaseException as raised:
            error = raised
        sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
        is_success = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        failure = self._explain(failure_of(error), error) if error is not None and not is_success else None
        if failure and not isinstance(error, SystemExit):
            print_to_stderr(failure.traceback)
        if os.getpid() != pid:
            raise error if isinstance(error, SystemExit) else SystemExit(int(not is_success))
        if isinstance(error, SystemExit) and not isinstance(error.code, int | None):
            print_to_stderr(f"{error.code}\n")
        while not failure and (threads := list(filter(_is_awaited, threading.enumerate()))):
            threads[0].join()
        return failure

    def _note_thread_failure(self, real: Callable[..., None], arguments: threading.ExceptHookArgs) -> None:
        if isinstance(arguments.exc_value, Exception):
            self.thread_failure = self.thread_failure or failure_of(arguments.exc_value)
        real(arguments)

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
        return self._compile(loader.path) if is_project_file(loader.path) else real(loader, name)

    def _compile(self, filename: str) -> CodeType:
        path = real_path(filename)
        source = self._edited_sources.get(path)
        if source is None:
            with open(path, "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) > MOST_SOURCE_BYTES:
                    raise ImportError(too_large(os.path.basename(path), size, MOST_SOURCE_BYTES))
                data = file.read()
            try:
                source = importlib.util.decode_source(re.sub(rb"\r\n?", b"\n", data))
            except (SyntaxError, UnicodeError):
                return compile(data, filename, "exec", dont_inherit=True)  # Raises, in Python's own words.
        else:
            lines = io.StringIO(f"{source}\n", newline=None).readlines()
            linecache.cache[filename] = (len(source), None, lines, filename)
        self.sources[path] = source
        self._before_running(path, source)
        return compile(source, filename, "exec", dont_inherit=True)


def print_to_stderr(text: str) -> None:
    """Among the script's output, if it has left us a way there."""
    with contextlib.suppress(Exception):
        sys.stderr.write(text)


def _is_awaited(thread: threading.Thread) -> bool:
    is_other = thread is not threading.current_thread()
    return is_other and thread.is_alive() and not thread.daemon and not _is_pooled(thread)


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


@cache
def load_function(reference: str) -> Callable[..., Any]:
    """`/path/file.py:function`. A file that the script has run already is not run again."""
    path, _, name = reference.rpartition(":")
    alike = (each for each in module_files() if os.path.basename(each[2]) == os.path.basename(path))
    module = next((module for _, module, file in alike if real_path(file) == real_path(path)), None)
    if module is None:
        spec = importlib.util.spec_from_file_location(f"_qdqlint_setting_{len(sys.modules)}", path)
        assert spec
        assert spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(os.path.dirname(path))
        spec.loader.exec_module(module)
    function: Callable[..., Any] = getattr(module, name)
    return function
