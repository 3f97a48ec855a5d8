"""The files and environment variables that a run reads, and the project files that it writes."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from qdqlint.report.stamps import digest, file_stamp
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.usercode import is_installed, is_user_file, stack

_READS = {"os.listdir", "os.scandir", "sqlite3.connect"}
_WRITES = {
    "os.link": (1,),
    "os.remove": (0,),
    "os.rename": (0, 1),
    "os.rmdir": (0,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "shutil.rmtree": (0,),
}
_EVENTS = frozenset({"open", "os.mkdir", *_READS, *_WRITES})
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC
_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/")

# Native code opens files without an audit event: module, function, position of the path, whether it writes.
_NATIVE_IO = (
    ("safetensors", "safe_open", 0, False),
    ("safetensors.torch", "save_file", 1, True),
    ("torch", "save", 1, True),
    ("torch", "export.save", 1, True),
    ("torch", "export.load", 0, False),
    ("torch", "jit.save", 1, True),
    ("torch", "jit.load", 0, False),
    ("torch", "jit.RecursiveScriptModule.save", 1, True),
    ("torchvision.io.image", "read_file", 0, False),
    ("cv2", "imread", 0, False),
    ("cv2", "imwrite", 0, True),
    ("h5py", "File.__init__", 1, False),
    ("pyarrow", "memory_map", 0, False),
    ("pyarrow.parquet", "read_table", 0, False),
    ("soundfile", "SoundFile.__init__", 1, False),
)
_recording: Dependencies | None = None


def watch_native_io() -> None:
    def opening(position: int, writes: bool, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _recording:
            named = (
                kwargs[key] for key in ("f", "filename", "path", "name", "file", "source") if key in kwargs
            )
            _recording.touch(args[position] if position < len(args) else next(named, None), writes)
        return real(*args, **kwargs)

    def install(function: str, position: int, writes: bool, module: ModuleType) -> None:
        wrap_if_present(module, function, partial(opening, position, writes))
        if function == "save":  # Pickle finds a function by its home module.
            module.serialization.save = module.save

    for module, *entry in _NATIVE_IO:
        when_imported(module, partial(install, *entry))  # type: ignore[arg-type]


class Dependencies:
    def __init__(self, project: str, before_write: Callable[[str], None]) -> None:
        self._project = os.path.join(os.path.realpath(project), "")
        self._before_write = before_write
        self._pid = os.getpid()
        self._stamps: dict[str, str] = {}
        self._written: set[str] = set()
        self._busy = False
        self._read_by_children = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.first_written: str | None = None
        self.environment: dict[str, str] = {}

    def record(self) -> None:
        global _recording
        _recording = self
        audit = self._audit
        sys.addaudithook(lambda event, arguments: audit(event, arguments) if event in _EVENTS else None)
        wrap(type(os.environ), "__getitem__", partial(self._read_variable, dict(os.environ)))

    def files(self) -> dict[str, str]:
        self._read_by_children.seek(0)
        for path in map(os.fsdecode, self._read_by_children.read().split(b"\0")[:-1]):
            if path not in self._stamps:
                self._stamps[path] = file_stamp(path)
        return {path: stamp for path, stamp in self._stamps.items() if not _was_temporary(path)}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self.touch(arguments[0], bool(arguments[2] & _WRITING))
        elif event == "os.mkdir":
            self._make_folder(os.path.realpath(os.fsdecode(arguments[0])))
        elif event in _WRITES:
            # A name relative to a folder's descriptor belongs to a tree that was announced as a whole.
            if event not in ("os.remove", "os.rmdir") or arguments[1] in (None, -1):
                for position in _WRITES[event]:
                    self.touch(arguments[position], writes=True)
        elif not self._busy and not _is_import_machinery():
            self.touch(arguments[0] or ".", writes=False)

    def _make_folder(self, path: str) -> None:
        """Does not count as written, since the next run will find the folder there."""
        is_ours = os.getpid() == self._pid and path.startswith(self._project) and not is_installed(path)
        if is_ours and "__pycache__" not in path and not os.path.exists(path):
            self._before_write(path)

    def touch(self, name: Any, writes: bool) -> None:
        if self._busy or not isinstance(name, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(name))
        if is_installed(path) or path.startswith(_NOT_DATA) or "__pycache__" in path or "\0" in path:
            return
        if os.getpid() != self._pid:
            if not writes:
                self._read_by_children.write(os.fsencode(path) + b"\0")
        elif writes:
            self._written.add(path)
            if os.path.realpath(path).startswith(self._project):
                self._before_write(path)
                self.first_written = self.first_written or path
        elif path not in self._stamps and path not in self._written and not path.endswith(".py"):
            self._busy = True
            try:
                if not (os.path.isdir(path) and _is_scratch(path)):
                    self._stamps[path] = file_stamp(path)
            finally:
                self._busy = False

    def _read_variable(
        self, initial: dict[str, str], real: Callable[..., Any], environ: Any, name: Any
    ) -> Any:
        if environ is os.environ and isinstance(name, str) and name not in self.environment:
            frames = (frame.f_code.co_filename for frame in stack(sys._getframe(2)))
            reader = next((file for file in frames if not _is_environ_plumbing(file)), "<none>")
            if is_user_file(reader) and name != "QDQLINT":
                self.environment[name] = digest(initial.get(name))
        return real(environ, name)


def _is_environ_plumbing(filename: str) -> bool:
    return filename.endswith(("<frozen os>", "_collections_abc>", f"{os.sep}os.py", "_collections_abc.py"))


def _is_import_machinery() -> bool:
    """Imports list every folder on the path, but depend only on the modules that they find."""
    files = (frame.f_code.co_filename for frame in stack(sys._getframe(1)))
    caller = next(file for file in files if file != __file__)
    return "importlib" in caller or "pkgutil" in caller or "pkg_resources" in caller


def _was_temporary(path: str) -> bool:
    """Such as what a compiler wrote for the script, in a folder that is gone again."""
    return not os.path.exists(path) and any(
        _is_scratch(str(each)) and not each.exists() for each in Path(path).parents
    )


def _is_scratch(folder: str) -> bool:
    parent, name = os.path.split(folder)
    return folder == tempfile.gettempdir() or (parent == tempfile.gettempdir() and name.startswith("tmp"))
