"""`--format github`: workflow commands, which GitHub Actions shows as annotations."""

from __future__ import annotations

import os
from pathlib import Path

from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView

_COMMANDS = {"error": "error", "warning": "warning", "information": "notice"}


def render(view: DiagnosisView) -> str:
    root = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    return "\n".join(_annotation(each, root) for each in view.diagnostics if each.severity in _COMMANDS)


def _annotation(diagnostic: Diagnostic, root: Path) -> str:
    path, span = Path(diagnostic.path), diagnostic.span
    properties = {
        "title": f"qdqlint ({diagnostic.code})",
        "file": (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
        "line": span.start.line,
        "col": span.start.column + 1,
        "endColumn": span.end.column + 1,
    }
    listed = ",".join(
        f"{key}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    return f"::{_COMMANDS[diagnostic.severity]} {listed}::{_escaped(diagnostic.full_text)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
