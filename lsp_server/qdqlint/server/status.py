"""What `qdqlint/status` says of a script."""

from __future__ import annotations

from collections import Counter
from typing import Any

from qdqlint.server.documents import Documents
from qdqlint.server.scripts import Script
from qdqlint.server.task_queue import TaskQueue


def status_of(script: Script, documents: Documents, tasks: TaskQueue) -> dict[str, Any]:
    record, view, task = script.session.record, script.view, tasks.running(script.path)
    failure = None if script.run_is_due else (script.failure_view or view).report.failure
    # The findings of results that a failed run has outdated are not counted.
    findings = () if script.session.failed and failure else view.diagnostics
    counts = Counter(each.severity for each in findings if each.code != "script-error")
    revision = record and (record.created_at, len(record.trials), record.searches), failure, script.name
    return {
        "uri": documents.uri(script.path),
        "name": script.name,
        "files": list(map(documents.uri, script.files)),
        "running": tasks.run_in_progress(script.path) is not None,
        "task": task and task.kind,
        "stale": script.staleness,
        "failure": failure and failure.message,
        "due": script.run_is_due,
        "summary": view.diagnosis.headlines[-1] if view.report.conversions else "",
        "warnings": counts["warning"],
        "errors": counts["error"] + bool(failure),
        "revision": f"{hash(revision):x}",
    }
