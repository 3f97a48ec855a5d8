"""The time and the memory that a run may take."""

from __future__ import annotations

import time

from qdqlint.report import Failure
from qdqlint.report.messages import Request
from qdqlint.worker import procfs
from qdqlint.worker.process import host

_DEFAULT_MEMORY_SHARE = 0.9
_SUM_DESCENDANTS_EVERY_S = 1.0


class RunLimits:
    """Checks a run against `timeout-s` and `memory-limit-mb`. `pid` is this process or its child."""

    def __init__(self, request: Request, pid: int) -> None:
        self._pid = pid
        self._timeout_s = request.timeout_s
        self._memory_mb = request.memory_limit_mb or int(host.memory_bytes() * _DEFAULT_MEMORY_SHARE) >> 20
        self._started_at = self._counted_at = time.monotonic()

    def exceeded(self) -> Failure | None:
        if time.monotonic() - self._started_at > self._timeout_s:
            message = f"The run was stopped here after {self._timeout_s:g} s (the `timeout-s` setting)."
            return Failure("timed out", message)
        if self._memory_mb and self._uses_more_than(self._memory_mb):
            usage = f"over {self._memory_mb} MB (the `memory-limit-mb` setting)"
            return Failure("crashed", f"The run was stopped here for using {usage}.")
        return None

    def _uses_more_than(self, limit_mb: int) -> bool:
        if _resident_mb(self._pid) > limit_mb:
            return True
        if time.monotonic() - self._counted_at < _SUM_DESCENDANTS_EVERY_S:
            return False
        processes = {self._pid, *host.descendants()}
        # Forks share pages, which the quick sum counts for each of them.
        is_over = all(sum(map(size_mb, processes)) > limit_mb for size_mb in (_resident_mb, _share_mb))
        self._counted_at = time.monotonic()
        return is_over


def _resident_mb(pid: int) -> int:
    """An address-space limit would not do: CUDA reserves terabytes."""
    return procfs.anonymous_bytes(pid) >> 20


def _share_mb(pid: int) -> int:
    return (procfs.number_in(f"/proc/{pid}/smaps_rollup", rb"Pss_Anon:\s*(\d+)") or 0) >> 10
