"""Where libraries keep what they download and compile. Nothing in these folders is the user's work."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Mapping


def code_caches(env: Mapping[str, str]) -> list[str]:
    """The folders from which libraries import Python code that they downloaded or generated."""
    return _folders(
        env.get("HF_MODULES_CACHE") or os.path.join(_hugging_face(env), "modules"),
        os.path.join(env.get("TORCH_HOME") or os.path.join(_user_cache(env), "torch"), "hub"),
        inductor_cache(env),
    )


def library_caches(env: Mapping[str, str]) -> list[str]:
    """All of them, as real paths."""
    named = ("hub", "xet", "assets", "datasets")
    return code_caches(env) + _folders(
        *(env.get(f"HF_{name.upper()}_CACHE") or os.path.join(_hugging_face(env), name) for name in named),
        *compile_caches(env).values(),
    )


def compile_caches(env: Mapping[str, str]) -> dict[str, str]:
    """Those that compilers write, by the variable that moves each."""
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": inductor_cache(env),
        "TORCH_EXTENSIONS_DIR": os.path.join(_user_cache(env), "torch_extensions"),
        "TRITON_CACHE_DIR": "~/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    }
    return {name: _folders(env.get(name) or default)[0] for name, default in defaults.items()}


def inductor_cache(env: Mapping[str, str]) -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        user = "unknown"
    return env.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def _hugging_face(env: Mapping[str, str]) -> str:
    return env.get("HF_HOME") or os.path.join(_user_cache(env), "huggingface")


def _user_cache(env: Mapping[str, str]) -> str:
    return env.get("XDG_CACHE_HOME") or "~/.cache"


def _folders(*paths: str) -> list[str]:
    return [os.path.realpath(os.path.expanduser(path)) for path in paths]
