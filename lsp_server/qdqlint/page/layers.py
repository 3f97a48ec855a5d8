"""One layer's figures, tensors and candidates, as JSON data."""

from __future__ import annotations

import base64
import math

from qdqlint.page.plain import Json, figure, place
from qdqlint.report import Candidate, Evidence, Layer
from qdqlint.rules.finding import place_of
from qdqlint.rules.summary import precision
from qdqlint.rules.wording import listed
from qdqlint.session.diagnostics.view import DiagnosisView


def layer_of(view: DiagnosisView, index: int, layer: Layer) -> Json:
    location = place_of(layer, view.report.conversions[index])
    return {
        "name": layer.fqn,
        "op": layer.op,
        "fused": layer.fused,
        "precision": precision(layer),
        "place": place(location and view.move(location)),
        "isInOutline": bool(layer.library_definition and view.diagnosis.outline_location(index, layer.fqn)),
        "local": figure(layer.local_sqnr_db),
        "propagated": figure(layer.propagated_sqnr_db),
        "weight": figure(layer.weight_sqnr_db),
        "impact": figure(layer.impact),
        "bytes": layer.weight_bytes,
        "tensors": [_tensor(each) for each in layer.evidence],
        "candidates": [_candidate(view, index, layer, each) for each in layer.candidates],
    }


def _tensor(evidence: Evidence) -> Json:
    bounds, shape = evidence.qparams.real_range, evidence.distribution
    return {
        "role": evidence.role,
        "producer": evidence.producer,
        "format": evidence.qparams.label,
        "range": bounds if bounds and all(map(math.isfinite, bounds)) else None,
        "step": figure(evidence.qparams.scale),
        "low": figure(evidence.low),
        "high": figure(evidence.high),
        "clipped": figure(evidence.clipped),
        "mask": None if evidence.mask is None else f"{evidence.mask:g}",
        "localShare": figure(evidence.local_share),
        "impactShare": figure(evidence.impact_share),
        "channels": evidence.channels,
        "channelsPerGroup": shape.channels_per_group if shape else 1,
        "histogram": base64.b64encode(shape.histogram if shape else b"").decode(),
        "channelRanges": base64.b64encode(shape.channel_ranges if shape else b"").decode(),
    }


def _candidate(view: DiagnosisView, index: int, layer: Layer, candidate: Candidate) -> Json:
    """Its output is that of the edit, which may have to change other layers too."""
    conversion, swap = view.report.conversions[index], view.diagnosis.estimators[index].swap(layer, candidate)
    others = [name for name in swap.fix.layers if name != layer.fqn]
    sqnr_db, divergence = candidate.output_sqnr_db, candidate.output_kl
    if conversion.history.is_changed:  # Most of the output's error is then no layer's.
        sqnr_db = divergence = None
    elif divergence is not None and (now := conversion.output.kl_divergence) is not None:
        sqnr_db, divergence = None if others else sqnr_db, now * swap.remaining
    elif sqnr_db is not None:
        sqnr_db = swap.sqnr_db(conversion)
    return {
        "name": candidate.name,
        "alsoChanges": "all layers" if candidate.is_global else listed(others, 2),
        "local": figure(candidate.local_sqnr_db),
        "output": figure(sqnr_db),
        "kl": figure(divergence),
        "bytes": candidate.weight_bytes,
    }
