"""What the page shows, as JSON data. Locations are those in the text as it is now."""

from __future__ import annotations

import base64
import math
import os
from typing import Any

from qdqlint import __version__
from qdqlint.report import Candidate, Conversion, Evidence, Layer, Location, Lowering
from qdqlint.report.inventory import impact_by_op
from qdqlint.report.output_state import state_of
from qdqlint.report.serialization import to_plain
from qdqlint.rules import lowering_tables
from qdqlint.rules.finding import place_of
from qdqlint.rules.history_table import history_table
from qdqlint.rules.summary import breakdown, describe_comparison, headline, loss_name, precision
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.record import Record

Json = dict[str, Any]


def content_of(view: DiagnosisView, record: Record | None, stale: str | None) -> Json:
    return {
        "version": __version__,
        "script": view.report.script,
        "name": os.path.basename(view.report.script),
        "measuredAt": record.created_at if record and view.report.has_results else None,
        "stale": stale,
        "threshold": view.diagnosis.settings.sqnr_threshold_db,
        "findings": _findings(view),
        "runs": [
            _conversion(view, conversion) | {"search": _search(record, index, conversion)}
            for index, conversion in enumerate(view.report.conversions)
        ],
        "lowerings": [_lowering(each) for each in view.report.lowerings],
    }


def _findings(view: DiagnosisView) -> list[Json]:
    placed = [(finding, each) for each in view.diagnostics for finding in each.findings]
    return [
        {
            "code": finding.code,
            "severity": finding.severity,
            "message": finding.message,
            "cause": finding.cause and finding.cause.text,
            "run": finding.conversion_index,
            "layer": finding.layer,
            "place": {"path": diagnostic.path, "line": diagnostic.line},
        }
        for finding, diagnostic in sorted(placed, key=lambda pair: pair[0].rank())
    ]


def _conversion(view: DiagnosisView, conversion: Conversion) -> Json:
    return {
        "name": conversion.name,
        "flow": conversion.flow,
        "headline": headline(conversion),
        "inputs": describe_comparison(conversion),
        "notes": conversion.notes,
        "state": state_of(conversion.output),
        "breakdown": breakdown(conversion),
        "steps": to_plain(history_table(conversion)),
        "loss": loss_name(conversion),
        "impactByOp": [(op, _figure(share)) for op, share in impact_by_op(conversion.layers).items()],
        "sqnr": None if state_of(conversion.output) == "not-finite" else _figure(conversion.output.sqnr_db),
        "kl": _figure(conversion.output.kl_divergence) if conversion.output.loss == "kl" else None,
        "bytes": conversion.weight_bytes,
        "layers": [_layer(view, conversion, layer) for layer in conversion.layers],
    }


def _layer(view: DiagnosisView, conversion: Conversion, layer: Layer) -> Json:
    return {
        "name": layer.fqn,
        "op": layer.op,
        "fused": layer.fused,
        "precision": precision(layer),
        "place": _place(view, place_of(layer, conversion)),
        "local": _figure(layer.local_sqnr_db),
        "propagated": _figure(layer.propagated_sqnr_db),
        "weight": _figure(layer.weight_sqnr_db),
        "impact": _figure(layer.impact),
        "bytes": layer.weight_bytes,
        "tensors": [_tensor(each) for each in layer.evidence],
        "candidates": [_candidate(each) for each in layer.candidates],
    }


def _tensor(evidence: Evidence) -> Json:
    bounds, shape = evidence.qparams.real_range, evidence.distribution
    return {
        "role": evidence.role,
        "producer": evidence.producer,
        "format": evidence.qparams.label,
        "range": bounds if bounds and all(map(math.isfinite, bounds)) else None,
        "step": _figure(evidence.qparams.scale),
        "low": _figure(evidence.low),
        "high": _figure(evidence.high),
        "clipped": _figure(evidence.clipped),
        "mask": None if evidence.mask is None else f"{evidence.mask:g}",
        "localShare": _figure(evidence.local_share),
        "impactShare": _figure(evidence.impact_share),
        "channels": evidence.channels,
        "channelsPerGroup": shape.channels_per_group if shape else 1,
        "histogram": base64.b64encode(shape.histogram if shape else b"").decode(),
        "channelRanges": base64.b64encode(shape.channel_ranges if shape else b"").decode(),
    }


def _candidate(candidate: Candidate) -> Json:
    return {
        "name": candidate.name,
        "local": _figure(candidate.local_sqnr_db),
        "output": _figure(candidate.output_sqnr_db),
        "kl": _figure(candidate.output_kl),
        "bytes": candidate.weight_bytes,
    }


def _lowering(lowering: Lowering) -> Json:
    return {
        "name": lowering.name,
        "run": lowering.run,
        "headline": lowering_tables.headline(lowering),
        "notes": lowering_tables.notes(lowering),
        "tables": to_plain(lowering_tables.tables(lowering)),
    }


def _search(record: Record | None, index: int, conversion: Conversion) -> Json | None:
    searches = record.searches if record else ()
    found = next((each for each in searches if (each.run, each.model) == (index, conversion.model)), None)
    if not (record and found):
        return None
    points = [point for point in found.points if point.sqnr_db is not None]
    is_by_sqnr = found.target_sqnr_db is not None and found.target_kl is None
    has_kl = conversion.output.loss == "kl" and all(_figure(x.kl_divergence) is not None for x in points)
    is_by_kl = has_kl and not is_by_sqnr
    return {
        "loss": "kl" if is_by_kl else "squared-error",
        "target": found.target_kl if is_by_kl else found.target_sqnr_db,
        "isEarlier": found.results_at != record.created_at,
        "points": [to_plain(point) | {"kl_divergence": _figure(point.kl_divergence)} for point in points],
    }


def _place(view: DiagnosisView, location: Location | None) -> Json | None:
    moved = location and view.move(location)
    return {"path": moved.path, "line": moved.line} if moved else None


def _figure(value: float | None) -> float | None:
    """JSON has no infinity and no NaN, and nobody reads the seventh digit."""
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
