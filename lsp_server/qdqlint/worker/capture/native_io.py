"""The functions of well-known libraries that open a file in native code, where Python does not see it.

Safety and freshness do not rest on this list. A writer that is missing here is refused instead of redirected,
and a reader is covered by the stamps of all the project's files.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from qdqlint.worker.capture.file_hooks import are_file_hooks_off
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.run_state import state

Intent = Literal["read", "replace", "append", "update"]
"""What a file is opened for. To update is to read and write."""
Opener = Callable[[str, Intent], str]
"""Is told of a file that is about to be opened, and returns the name to open instead."""


class _Opening:
    opener: Opener | None = None


@dataclass(frozen=True)
class _Argument:
    position: int
    keyword: str = ""

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.keyword)


@dataclass(frozen=True)
class _Function:
    module: str
    name: str
    path: _Argument
    intent: Intent | _Argument
    """An argument is a mode, as for `open`, or a flag that asks for a writable mapping."""


_FUNCTIONS = (
    _Function("torch", "_C.PyTorchFileWriter.__init__", _Argument(1), "replace"),
    _Function("torch", "_C.PyTorchFileReader.__init__", _Argument(1), "read"),
    _Function("torch", "_C.ScriptModule.save", _Argument(1, "filename"), "replace"),
    _Function("torch", "_C.ScriptModule._save_for_mobile", _Argument(1, "filename"), "replace"),
    _Function("torch", "_C.ScriptFunction.save", _Argument(1, "filename"), "replace"),
    _Function("torch", "_C.import_ir_module", _Argument(1), "read"),
    _Function("torch", "_C._load_for_lite_interpreter", _Argument(0), "read"),
    _Function("torch", "from_file", _Argument(0, "filename"), _Argument(1, "shared")),
    _Function("torch", "UntypedStorage.from_file", _Argument(0, "filename"), _Argument(1, "shared")),
    _Function("torch", "autograd.profiler.profile.export_chrome_trace", _Argument(1, "path"), "replace"),
    _Function("torchvision.io.image", "read_file", _Argument(0, "path"), "read"),
    _Function("torchvision.io.image", "write_file", _Argument(0, "filename"), "replace"),
    _Function("executorch.extension.pybindings.portable_lib", "_load_for_executorch", _Argument(0), "read"),
    _Function("executorch.extension.pybindings.portable_lib", "_load_program", _Argument(0), "read"),
    _Function("safetensors", "safe_open", _Argument(0, "filename"), "read"),
    _Function("safetensors", "serialize_file", _Argument(1, "filename"), "replace"),
    _Function("tokenizers", "Tokenizer.from_file", _Argument(0, "path"), "read"),
    _Function("tokenizers", "Tokenizer.save", _Argument(1, "path"), "replace"),
    _Function("onnxruntime", "InferenceSession.__init__", _Argument(1, "path_or_bytes"), "read"),
    _Function("cv2", "imread", _Argument(0, "filename"), "read"),
    _Function("cv2", "imwrite", _Argument(0, "filename"), "replace"),
    _Function("h5py", "File.__init__", _Argument(1, "name"), _Argument(2, "mode")),
    _Function("soundfile", "SoundFile.__init__", _Argument(1, "file"), _Argument(2, "mode")),
    _Function("pyarrow", "memory_map", _Argument(0, "path"), _Argument(1, "mode")),
    _Function("pyarrow.parquet.core", "read_table", _Argument(0, "source"), "read"),
    _Function("pyarrow.parquet.core", "ParquetFile.__init__", _Argument(1, "source"), "read"),
    _Function("pyarrow.parquet.core", "ParquetWriter.__init__", _Argument(1, "where"), "replace"),
    _Function("_winapi", "CopyFile2", _Argument(0), "read"),
    _Function("_winapi", "CopyFile2", _Argument(1), "replace"),
)


def install() -> None:
    """Before the libraries are imported, so that nobody holds the functions as they were."""
    for function in _FUNCTIONS:
        around = partial(_call, function)
        when_imported(function.module, partial(wrap_if_present, name=function.name, around=around))
    when_imported("sqlite3.dbapi2", lambda module: wrap(module, "connect", _connect))


def open_through(opener: Opener) -> None:
    state().part(_Opening).opener = opener


def _opener() -> Opener | None:
    return None if are_file_hooks_off() else state().part(_Opening).opener


def _call(function: _Function, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    path, intent = function.path, function.intent
    if (opener := _opener()) and isinstance(name := path.of(args, kwargs), str | bytes | os.PathLike):
        name = os.fsdecode(name)
        intent = intent if isinstance(intent, str) else _intent_of(intent.of(args, kwargs))
        if "://" not in name and (instead := opener(name, intent)) != name:
            if path.position < len(args):
                args = (*args[: path.position], instead, *args[path.position + 1 :])
            else:
                kwargs[path.keyword] = instead
    return real(*args, **kwargs)


def _intent_of(mode: object) -> Intent:
    if not mode or mode in ("r", "rb"):
        return "read"
    return "replace" if isinstance(mode, str) and "w" in mode else "update"


def _connect(real: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """SQLite writes beside a database even to read it, so every connection is an update."""
    if (opener := _opener()) and (path := database_file(database)):
        for journal in ("-wal", "-journal"):
            opener(path + journal, "update")
        if (instead := opener(path, "update")) != path:
            name = os.fsdecode(database)
            database = f"{Path(instead).as_uri()}?{urlsplit(name).query}" if name != path else instead
    return real(database, *args, **kwargs)


def database_file(database: Any) -> str | None:
    """The file that a name or a URI of SQLite's stands for. None for a database in memory."""
    name = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
    if name.startswith("file:"):
        uri = urlsplit(name)
        name = "" if "mode=memory" in uri.query else unquote(uri.path)
        if os.path.splitdrive(name[1:])[0]:  # As in file:///C:/runs.db.
            name = name[1:]
    return None if name in ("", ":memory:") else name
