"""Hundreds of diagnostics are published in slices. The results are stored, so nothing imports torch."""

import time

import pytest

from qdqlint.report import Conversion, Error, Inputs, Layer, Location, Report
from qdqlint.report.messages import RunMetadata
from qdqlint.session.record import Conditions, Record
from tests.editor import Editor

pytestmark = pytest.mark.no_torch

LINES = 600


def store_results(project):
    text = "".join(f"net.l{n} = Linear()\n" for n in range(LINES))
    path = str(project.write("quantize.py", text))
    layers = tuple(
        Layer(f"l{n}", "linear", True, definition=Location(path, n + 1), local=Error(1.0))
        for n in range(LINES)
    )
    report = Report(
        path, (Conversion("pt2e", None, layers=layers, inputs=Inputs("script", 1)),), None, {path: text}
    )
    session = project.session()
    record = Record(report, RunMetadata(), Conditions.of(session.settings, session.cwd), time.time())
    project.cache.store(session.target, (), record)
    return session, record


async def test_the_last_of_many_keystrokes_decides_where_diagnostics_are(project, editor):
    store_results(project)
    editor.open("quantize.py")
    await editor.until(lambda: len(editor.diagnostics("quantize.py")) == LINES)
    lines = editor.texts["quantize.py"].split("\n")
    for at in (500, 300, 100):
        lines[at : at + 1] = ["# é", "def ("]
        editor.type("quantize.py", "\n".join(lines))
        assert "**l599**" in await editor.hover("quantize.py", lines.index("net.l599 = Linear()"))
    await editor.until(lambda: len(editor.diagnostics("quantize.py")) == LINES - 3)
    for each in editor.diagnostics("quantize.py"):
        start, end = each.range.start, each.range.end
        assert lines[start.line][start.character : end.character] == "net." + each.message.partition(":")[0]
        assert "stale" in each.message


def test_a_record_that_gains_trials_is_stored_whole_each_time(project):
    session, record = store_results(project)
    for key in ("first", "second", "first"):
        record.trials[key] = Report(f"{key} of {len(record.trials)}")
        project.cache.store(session.target, (), record)
        assert project.cache.load(session.target, ()) == record


async def test_the_server_ends_quietly_during_a_run(project, capfd):
    project.write(
        "quantize.py", "import time\nwhile True:\n    print('epoch', flush=True)\n    time.sleep(0.01)"
    )
    editor = await Editor(project.root).start(project.cache.folder)
    await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
    await editor.until(lambda: any("epoch" in each.message for each in editor.client.log_messages))
    await editor.stop()
    assert editor.server.returncode == 0
    assert "Traceback" not in capfd.readouterr().err
