"""`--format json`."""

from __future__ import annotations

import json
from typing import Any

from qdqlint.report import Location
from qdqlint.report.collector import without_collections
from qdqlint.report.json_form import SCHEMA, conversion_to_json, lowering_to_json
from qdqlint.session.diagnosis import Diagnostic
from qdqlint.session.offers import Offer, Offers
from qdqlint.session.view import View


@without_collections()
def render(view: View, offers: Offers, cached: bool) -> str:
    runs = [conversion_to_json(run) for run in view.report.conversions]
    for run, entry in zip(view.report.conversions, runs, strict=True):
        for layer, data in zip(run.layers, entry["layers"], strict=True):
            # Cached results follow their lines through edits of comments and formatting.
            for location, place in zip(
                (layer.definition, *layer.calls), (data["definition"], *data["calls"]), strict=True
            ):
                if moved := location and view.move(location):
                    place["line"] = moved.line
    diagnostics = [_diagnostic(each, offers) for each in view.diagnostics]
    document = {
        "schema": SCHEMA,
        "script": view.report.script,
        "cached": cached,
        "runs": runs,
        "lowerings": lowerings(view),
        "diagnostics": diagnostics,
    }
    return json.dumps(document, allow_nan=False)


def lowerings(view: View) -> list[dict[str, Any]]:
    def followed(value: Any) -> Any:
        if isinstance(value, list):
            return [followed(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"path", "line"} and isinstance(value["path"], str):
            moved = view.move(Location(**value))
            return value | {"line": moved.line} if moved else value
        return {key: followed(item) for key, item in value.items()}

    return [followed(lowering_to_json(lowering)) for lowering in view.report.lowerings]


def _diagnostic(diagnostic: Diagnostic, offers: Offers) -> dict[str, Any]:
    worst, cause = diagnostic.findings[0], diagnostic.cause
    return {
        "code": diagnostic.code,
        "severity": diagnostic.severity,
        "path": diagnostic.path,
        "line": diagnostic.line,
        "column": diagnostic.span.start.column + 1,
        "run": worst.run,
        "layers": diagnostic.layers,
        "message": diagnostic.message,
        "cause": cause and cause.text,
        "cause_kind": cause and cause.kind,
        "fixes": [_fix(offer) for offer in offers.for_finding(worst)]
        if diagnostic.severity == "warning"
        else [],
    }


def _fix(offer: Offer) -> dict[str, Any]:
    return {
        "title": offer.title,
        "measured": offer.verdict is not None,
        "not_measured": offer.not_measured,
        "output_sqnr_db": offer.verdict and offer.verdict.sqnr_db,
        "not_editable": offer.obstacle and str(offer.obstacle),
        "snippet": offer.obstacle and offer.obstacle.snippet,
    }
