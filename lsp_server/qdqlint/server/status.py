"""`qdqlint/status`, a notification of our own from which a client can fill a status bar."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from qdqlint.server.documents import Documents
from qdqlint.server.scripts import Script
from qdqlint.server.task_queue import TaskQueue

STATUS = "qdqlint/status"


def status_of(scripts: Sequence[Script], tasks: TaskQueue, documents: Documents) -> list[dict[str, Any]]:
    def entry(script: Script) -> dict[str, Any]:
        counts = Counter(each.severity for each in (script.failure_view or script.view).diagnostics)
        return {
            "uri": documents.uri(script.path),
            "running": tasks.run_in_progress(script.path) is not None,
            "stale": script.staleness,
            "summary": script.view.diagnosis.headlines[-1] if script.view.report.conversions else "",
            "warnings": counts["warning"],
            "errors": counts["error"],
        }

    return list(map(entry, scripts))
