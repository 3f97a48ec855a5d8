"""No process outlives a run, even one that has left its group, under a script that holds the GIL."""

import signal

import pytest
from lsprotocol import types

from tests.editor import Editor
from tests.scripts.worst import HOLDS_THE_GIL, RUNAWAY_PIDS, RUNAWAYS, Case
from tests.session.processes import assert_all_end, cancel, interrupt, is_running, pids_in

pytestmark = pytest.mark.no_torch

STUBBORN = Case(RUNAWAYS + HOLDS_THE_GIL, "never ends").text


def test_a_cancel(light):
    light.write("quantize.py", STUBBORN)
    pids = interrupt(light.session(), cancel, RUNAWAY_PIDS)
    assert len(pids) == RUNAWAY_PIDS
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_line(project, start_cli, number):
    project.write("quantize.py", STUBBORN)
    process, printed = start_cli("check", "quantize.py", "--", "--and-its-worker"), ""
    while len(pids_in(printed)) < RUNAWAY_PIDS:
        printed += next(process.stderr)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if number in (signal.SIGINT, signal.SIGTERM) else -number)
    assert_all_end(pids_in(printed))


async def started_in(editor, count):
    def pids():
        return pids_in("".join(f"{each.message}\n" for each in editor.client.log_messages))

    await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
    await editor.until(lambda: len(pids()) >= count)
    return pids()


async def test_a_cancel_in_the_editor(project, editor):
    project.write("quantize.py", STUBBORN)
    pids = await started_in(editor, RUNAWAY_PIDS)
    ((token, _),) = editor.progress("begin")
    editor.client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(token))
    await editor.until(lambda: editor.progress("end"))
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("stage", ["running", pytest.param("importing", marks=pytest.mark.system)])
async def test_a_server_that_is_killed(project, tmp_path, stage):
    (site := tmp_path / "site-packages").mkdir()
    (site / "slow.py").write_text(
        "import os, time\nos.write(2, b'pids %d %d\\n' % (os.getpid(), os.getppid()))\ntime.sleep(120)"
    )
    project.write("quantize.py", STUBBORN if stage == "running" else "import slow")
    settings = {"args": ["--and-its-worker"], "env": {"PYTHONPATH": str(site)}}
    editor = await Editor(project.root).start(project.cache.folder, settings)
    pids = await started_in(editor, RUNAWAY_PIDS if stage == "running" else 2)
    editor.server.kill()
    await editor.client.stop()
    assert_all_end(pids)
