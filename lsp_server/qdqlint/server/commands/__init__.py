"""`workspace/executeCommand`. A command that cannot be carried out raises `InvalidParams` with a sentence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qdqlint.server.commands import applying, fixing, navigation, report, running

ANALYZE, CANCEL = "qdqlint.analyze", "qdqlint.cancel"
FIX, REPAIR, APPLY_PLAN = "qdqlint.fix", "qdqlint.repair", "qdqlint.applyPlan"
REPORT, OUTLINE, LOCATE, REVEAL = "qdqlint.report", "qdqlint.outline", "qdqlint.locate", "qdqlint.reveal"

COMMANDS: dict[str, Callable[..., Any]] = {
    ANALYZE: running.analyze,
    CANCEL: running.cancel,
    FIX: fixing.fix,
    REPAIR: applying.repair,
    APPLY_PLAN: applying.apply_plan,
    REPORT: report.report,
    OUTLINE: navigation.outline,
    LOCATE: navigation.locate,
    REVEAL: navigation.reveal,
}
