"""`qdqlint fix --format json`."""

from __future__ import annotations

import json
import os
from typing import Any

from qdqlint.fixes.curve import curve_of
from qdqlint.fixes.outcomes import Outcome
from qdqlint.fixes.search import Search
from qdqlint.fixes.titles import config_title
from qdqlint.fixes.verdict import float_layers, verdict_of
from qdqlint.planner.goal import agreement
from qdqlint.planner.size_limit import average_bits
from qdqlint.report.json_form import SCHEMA
from qdqlint.report.serialization import plain_writer
from qdqlint.session.fixing.results import FixResult, ModelResult
from qdqlint.source.edits import FileEdit

_strict = plain_writer(only_finite=True)


def render(result: FixResult, is_written: bool) -> str:
    document = {
        "schema": SCHEMA,
        "reached": result.reached,
        "written": is_written,
        "summary": result.summary,
        "runs": list(map(_run, result.models)),
        "edits": list(map(_edit, result.edits)),
    }
    return json.dumps(_strict(document), allow_nan=False)


def _run(model: ModelResult) -> dict[str, Any]:
    search, best = model.search, model.after
    return {
        "name": model.before.conversion.name,
        "reached": model.is_met,
        **_plan(search),
        "other_steps": [
            {"name": x.start.name, **_plan(x)} for x in model.searches if x is not search and x.has_an_edit
        ],
        "changed_later": model.changed_later,
        "repairs_s": best.conversion.repairs.applied_s,
        "max_bytes": search.outcomes.most_bytes,
        "before": _model(model.before, search),
        "after": _model(best, search),
        "curve": curve_of(search),
    }


def _plan(search: Search) -> dict[str, Any]:
    fix = search.best().fix
    title = config_title(fix, search.start) or None
    return {"title": title, "default": fix.everywhere, "exceptions": dict(fix.layers), "repairs": fix.repairs}


def _model(outcome: Outcome, search: Search) -> dict[str, Any]:
    conversion = outcome.conversion
    lowerings = (each for each in outcome.report.lowerings if each.run == outcome.fix.conversion_index)
    return {
        "packed_bytes": conversion.weight_bytes,
        "saved_bytes": conversion.inventory.saved_bytes,
        "bits": average_bits(conversion, search.start),
        "sqnr_db": conversion.output.sqnr_db,
        "kl_divergence": conversion.output.kl_divergence,
        "agreement": agreement(conversion.output),
        "metric": conversion.output.quantized_metric,
        "held_back": verdict_of(conversion),
        "float_layers": float_layers(conversion),
        "delegation": [
            {"name": each.name, "delegated": found.delegated, "not_delegated": found.not_delegated}
            for each in lowerings
            if (found := each.delegation)
        ],
    }


def _edit(edit: FileEdit) -> dict[str, Any]:
    return {"path": edit.path, "is_new": edit.is_new, "diff": edit.diff(os.path.relpath(edit.path))}
