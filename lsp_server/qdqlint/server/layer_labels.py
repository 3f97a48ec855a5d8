"""A layer in a few words, for hints, lenses and completions. None looks healthy while it has a problem."""

from __future__ import annotations

from qdqlint.printable import printable
from qdqlint.report import Layer
from qdqlint.rules import low_sqnr
from qdqlint.rules.finding import Finding
from qdqlint.rules.summary import precision
from qdqlint.rules.wording import decibels, percent
from qdqlint.session.diagnostics.view import DiagnosisView

SIGN = "⚠"


def label_of(view: DiagnosisView, index: int, layer: Layer) -> str:
    problem, parts = view.problem_of_layer(index, layer), [precision(layer)]
    if problem and problem.brief:
        return f"{parts[0]} · {warning_of(problem, layer)}"
    if layer.local and layer.local.is_non_finite:
        parts.append("NaN or inf")
    elif (figure := layer.own_sqnr_db) is not None:
        parts += [decibels(figure), *[percent(layer.impact)] * (layer.impact is not None)]
    return " · ".join(parts) + mark(view.mistake_of_model(index) or problem)


def warning_of(problem: Finding, layer: Layer) -> str:
    culprit = f"{problem.layer} " * (layer.fqn in problem.victims)
    return printable(f"{SIGN} {culprit}{problem.brief or problem.code}")


def mark(problem: Finding | None) -> str:
    """What follows a layer's figures. A low SQNR needs nothing, since it is one of them."""
    return f" · {SIGN} {problem.code}" if problem and problem.code != low_sqnr.CODE else ""
