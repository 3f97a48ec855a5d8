"""The queue of runs."""

import asyncio

from qdqlint.server.app import create
from qdqlint.server.task_queue import Task, TaskQueue, Urgency


async def test_a_run_that_is_cancelled_before_it_starts_is_no_longer_shown_as_running():
    shown, worked = [], []
    runner = TaskQueue(create(), lambda: shown.append(runner.run_in_progress("a.py")))
    runner.submit(Task("a.py", "Analyzing", Urgency.SAVED, worked.append))
    runner.cancel_all()
    await asyncio.sleep(0)
    assert (shown, worked) == ([None], [])
