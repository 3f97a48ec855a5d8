"""`--format json`."""

from __future__ import annotations

import json
from typing import Any

from qdqlint.cli.fix_command import FixCommand
from qdqlint.report import Conversion, Location
from qdqlint.report.gc_pause import gc_paused
from qdqlint.report.json_form import SCHEMA, conversion_to_json, lowering_to_json
from qdqlint.session.diagnostics.diagnosis import Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import Offers


@gc_paused()
def render(view: DiagnosisView, offers: Offers, command: FixCommand, cached: bool) -> str:
    entries = [conversion_to_json(conversion) for conversion in view.report.conversions]
    for index, (conversion, entry) in enumerate(zip(view.report.conversions, entries, strict=True)):
        entry |= _model_fixes(offers, index, conversion, command)
        for layer, data in zip(conversion.layers, entry["layers"], strict=True):
            # Cached results follow their lines through edits of comments and formatting.
            places = data["definition"], *data["calls"]
            for location, place in zip((layer.definition, *layer.calls), places, strict=True):
                if moved := location and view.move(location):
                    place["line"] = moved.line
    diagnostics = [_diagnostic(each, offers) for each in view.diagnostics]
    document = {
        "schema": SCHEMA,
        "script": view.report.script,
        "cached": cached,
        "runs": entries,
        "lowerings": lowerings(view),
        "diagnostics": diagnostics,
    }
    return json.dumps(document, allow_nan=False)


def lowerings(view: DiagnosisView) -> list[dict[str, Any]]:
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
        "run": worst.conversion_index,
        "layers": diagnostic.layers,
        "message": diagnostic.message,
        "cause": cause and cause.text,
        "cause_kind": cause and cause.kind,
        "fixes": [_fix(offer) for offer in offers.for_diagnostic(diagnostic)],
    }


def _model_fixes(offers: Offers, index: int, conversion: Conversion, command: FixCommand) -> dict[str, Any]:
    found, repaired = offers.for_model(index), offers.with_repairs(index)
    best, step_up = found.best, found.step_up
    return {
        "best_fix": best and _fix(best) | {"command": command.at_this_size()},
        "with_repairs": repaired and _fix(repaired) | {"command": command.at_this_size()},
        "step_up": step_up and _fix(step_up) | {"command": command.up_to(found.step_up_bytes, conversion)},
    }


def _fix(offer: Offer) -> dict[str, Any]:
    return {
        "title": offer.title,
        "measured": offer.measured is not None,
        "not_measured": offer.not_measured,
        "output_sqnr_db": offer.measured and offer.measured.sqnr_db,
        "gain_db": offer.gain_db,
        "not_editable": offer.obstacle and str(offer.obstacle),
        "snippet": offer.obstacle and offer.obstacle.snippet,
    }
