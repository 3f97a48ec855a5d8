"""Starts the worker from code that arrives on its channel, on a machine that has none of our files.

This text is the argument of `python -c`. It greets, reads the bundle that answers the greeting, and imports
from that in memory. With an argument it talks to that socket, and else on stdin and stdout.
"""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("qdqlint needs Python 3.10 or newer, and this is " + sys.version.split()[0])
    if sys.path[:1] == [""]:  # The user's modules must not stand in for the standard library's.
        del sys.path[0]

import importlib
import json
import os
import zlib
from importlib.machinery import ModuleSpec
from types import ModuleType

GREETING = b"qdqlint awaits its code\n"
_ROOT = "/<qdqlint>/"


class _Importer:
    def __init__(self, files: "dict[str, str]") -> None:
        self._files = files

    def _file(self, name: str) -> "str | None":
        stem = name.replace(".", "/")
        return next((file for file in (stem + "/__init__.py", stem + ".py") if file in self._files), None)

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        file = self._file(name)
        if file is None:
            return None
        is_package = file.endswith("/__init__.py")
        spec = ModuleSpec(name, self, origin=_ROOT + file, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        code = compile(self.get_source(module.__name__), str(module.__file__), "exec", dont_inherit=True)
        exec(code, vars(module))

    def get_source(self, name: str) -> str:
        return self._files[self._file(name) or name]


def _read(descriptor: int, size: int) -> bytes:
    """Not a byte more: the first request follows."""
    data = b""
    while len(data) < size:
        data += os.read(descriptor, size - len(data)) or sys.exit("qdqlint's code did not arrive.")
    return data


def _start() -> None:
    incoming, outgoing = 0, 1
    if sys.argv[1:]:
        import socket

        line = socket.socket(socket.AF_UNIX)
        line.connect(sys.argv[1])
        incoming = outgoing = line.detach()
    else:
        os.write(outgoing, GREETING)
    header = _read(incoming, 4)
    bundle = _read(incoming, int.from_bytes(header, "big"))
    files = json.loads(zlib.decompress(bundle))
    sys.meta_path.insert(0, _Importer(files))

    from qdqlint.worker.main_loop import serve
    from qdqlint.worker.process.channel import Channel
    from qdqlint.worker.process.torchrun import WorkerCommand

    msgpack = importlib.import_module("_qdqlint_msgpack.fallback")
    is_rank = incoming == outgoing
    channel = Channel.from_socket(incoming, msgpack) if is_rank else Channel.from_standard_streams(msgpack)
    serve(channel, WorkerCommand(("-c", files["qdqlint/worker/bootstrap.py"]), header + bundle))


if __name__ == "__main__":
    _start()
