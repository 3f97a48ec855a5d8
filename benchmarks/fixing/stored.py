"""Results that do not depend on qdqlint, kept between runs and shared between checkouts."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_FOLDER = Path(os.environ.get("QDQLINT_BENCHMARK_CACHE") or _USER_CACHE / "qdqlint-benchmarks")
_LIBRARIES = ("torch", "torchvision", "torchao", "executorch", "timm", "transformers", "scikit-image")


def path_for(suffix: str, *inputs: object) -> Path:
    """Where the result of these inputs belongs, under the installed libraries."""
    key = json.dumps(
        [inputs, platform.python_version(), [version(each) for each in _LIBRARIES]], sort_keys=True
    )
    _FOLDER.mkdir(parents=True, exist_ok=True)
    return _FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{suffix}"


def store(path: Path, result: object) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(result))
    partial.replace(path)
