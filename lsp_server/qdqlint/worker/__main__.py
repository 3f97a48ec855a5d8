"""Starts the worker in an interpreter that may have none of our packages: `python __main__.py MSGPACK_DIR`.

A rank under torchrun gets one more argument: the socket that it talks to in place of stdin and stdout.
Nothing is added to `sys.path`, so nothing of ours can shadow a package of the user's.
"""

import importlib
import importlib.util
import os
import sys
import types


def _load_ourselves() -> None:
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("qdqlint", os.path.join(folder, "__init__.py"))
    assert spec
    assert spec.loader
    sys.modules["qdqlint"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def _load_private_msgpack(folder: str) -> types.ModuleType:
    """Its pure-Python half, since the compiled one may have been built for another interpreter."""
    sys.modules["_qdqlint_msgpack"] = package = types.ModuleType("_qdqlint_msgpack")
    package.__path__ = [folder]
    return importlib.import_module("_qdqlint_msgpack.fallback")


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("qdqlint needs Python 3.10 or newer, and this is " + sys.version.split()[0])
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    _load_ourselves()

    from qdqlint.worker.main_loop import serve
    from qdqlint.worker.process.channel import Channel
    from qdqlint.worker.process.torchrun import WorkerCommand, connect

    msgpack = _load_private_msgpack(sys.argv[1])
    channel = connect(sys.argv[2], msgpack) if sys.argv[2:] else Channel.from_standard_streams(msgpack)
    serve(channel, WorkerCommand((os.path.abspath(__file__), sys.argv[1])))
