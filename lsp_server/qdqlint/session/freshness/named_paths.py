"""The paths that a script's text and arguments name, which native code may open unseen."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence

from qdqlint.report import Report
from qdqlint.source.text import parsed

_LONGEST_PATH = 1024
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/")


def named_paths(report: Report, args: Sequence[str], cwd: str) -> list[str]:
    """Those that exist, as real paths. A name without a folder is left to the project's snapshot."""
    nodes = (node for source in report.sources.values() for node in parsed(source).nodes)
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    texts = {*args, *(each for each in strings if len(each) < _LONGEST_PATH and "\n" not in each)}
    words = texts | {word for text in texts for word in text.replace("=", " ").split()}
    names = (os.path.expanduser(word) for word in words if "/" in word or os.sep in word or word == os.pardir)
    bases = {cwd, os.path.dirname(report.script)}
    paths = {os.path.join(base, name) for name in names for base in bases}
    real = {os.path.realpath(path) for path in paths if os.path.isfile(path) or os.path.isdir(path)}
    return sorted(path for path in real if not path.startswith(_SYSTEM_FOLDERS))
