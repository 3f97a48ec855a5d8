"""The user's module classes in a file, each with the layers inside its instances."""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass

from qdqlint.report import Layer
from qdqlint.session.view import View


@dataclass(frozen=True)
class Instances:
    run: int
    names: list[str]
    layers: list[Layer]
    """Worst first."""


def classes_by_line(view: View, path: str) -> dict[int, list[Instances]]:
    source = view.source(path)
    classes = [node for node in source.nodes if isinstance(node, ast.ClassDef)] if source else []
    found: dict[int, list[Instances]] = defaultdict(list)
    for (run, body), (names, layers) in view.judgement.layers_by_class.items():
        line = view.line_of(body, path)
        around = [each.lineno for each in classes if line and each.lineno <= line <= (each.end_lineno or 0)]
        if around and layers:
            found[max(around)].append(Instances(run, names, layers))
    return found
