"""`--format sarif`: SARIF 2.1.0, with paths relative to the working directory where they lie inside it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qdqlint import __version__
from qdqlint.rules import RULES, manual
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView

_LEVELS = {"error": "error", "warning": "warning", "information": "note", "hint": "note"}
_LINK_TEXT = re.compile(r"\[((?:\\.|[^][\\])*)\](?=\([^)]*\))")


def render(view: DiagnosisView) -> str:
    root = Path.cwd().resolve()
    driver = {"name": "qdqlint", "version": __version__, "rules": [_rule(code) for code in RULES]}
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": view.report.failure is None}],
        "originalUriBaseIds": {"ROOT": {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(diagnostic, root) for diagnostic in view.diagnostics],
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


def _rule(code: str) -> dict[str, Any]:
    text = manual(code)
    summary = text.partition("\n\n")[0]
    return {"id": code, "shortDescription": {"text": summary}, "help": {"text": text, "markdown": text}}


def _result(diagnostic: Diagnostic, root: Path) -> dict[str, Any]:
    path, span = Path(diagnostic.path), diagnostic.span
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root):
        artifact = {"uri": quote(os.fsencode(path.relative_to(root).as_posix())), "uriBaseId": "ROOT"}
    region = {
        "startLine": span.start.line,
        "startColumn": span.start.column + 1,
        "endLine": span.end.line,
        "endColumn": span.end.column + 1,
    }
    location = {
        "physicalLocation": {"artifactLocation": artifact, "region": region},
        "logicalLocations": [{"fullyQualifiedName": name} for name in diagnostic.layers],
    }
    return {
        "ruleId": diagnostic.code,
        "level": _LEVELS[diagnostic.severity],
        "message": {"text": _literal(diagnostic.full_text)},
        "locations": [location],
    }


def _literal(text: str) -> str:
    """Braces make a placeholder (§3.11.5). Brackets are plain text unless they make a link (§3.11.6)."""
    return _LINK_TEXT.sub(r"\\[\1\\]", text).replace("{", "{{").replace("}", "}}")
