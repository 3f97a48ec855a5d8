"""How long a script's error stays, and what is shown beside it."""

import pytest

from tests.scripts.worst import RESULTS
from tests.server.test_commands import analyze

pytestmark = pytest.mark.no_torch

GOOD = f"size = 1{RESULTS}"
"""It has four lines."""


def errors(editor):
    return [(each.range.start.line, each.message) for each in editor.diagnostics("run.py", "script-error")]


async def save(editor, text, is_run):
    before = len(editor.progress("end"))
    editor.type("run.py", text)
    editor.save("run.py")
    await editor.until(lambda: len(editor.progress("end")) == before + is_run)
    await editor.lenses("run.py")  # Its answer comes after all that the save has published.


async def test_the_error_of_a_first_run_goes_once_a_change_is_saved(project, editor):
    broken = GOOD.replace("size = 1", "size = 1 / 0")
    project.write("run.py", broken)
    editor.open("run.py")
    await analyze(editor, "run.py")
    assert errors(editor) == [(0, "ZeroDivisionError: division by zero")]
    assert "ZeroDivisionError" in (await editor.command("qdqlint.report", editor.uri("run.py")))["html"]

    await save(editor, f"# A comment.\n{broken}", is_run=False)
    editor.type("run.py", f"# A comment.\n{GOOD}")
    place = {"path": str(project.root / "run.py"), "line": 1}
    assert (await editor.command("qdqlint.locate", editor.uri("run.py"), place))["line"] == 2
    assert (len(errors(editor)), editor.status["run.py"].errors, editor.status["run.py"].due) == (1, 1, False)

    await save(editor, GOOD, is_run=False)
    assert (errors(editor), editor.status["run.py"].errors, editor.status["run.py"].due) == ([], 0, True)
    await analyze(editor, "run.py")
    assert not editor.status["run.py"].due


async def test_a_failure_is_reported_with_the_old_results_until_it_is_undone(project, editor):
    project.write("run.py", GOOD)
    project.write("pyproject.toml", "[tool.qdqlint]\nrun-on-save = 'never'")
    editor.open("run.py")
    await analyze(editor, "run.py")
    await save(editor, GOOD.replace("size = 1", "size = 1 / 0"), is_run=False)
    await analyze(editor, "run.py")
    page = (await editor.command("qdqlint.report", editor.uri("run.py")))["html"]
    assert ("ZeroDivisionError" in page, '"flow":"eager"' in page) == (True, True)

    await save(editor, GOOD, is_run=False)
    assert (errors(editor), editor.status["run.py"].stale) == ([], None)
    assert "ZeroDivisionError" not in (await editor.command("qdqlint.report", editor.uri("run.py")))["html"]


async def test_an_error_past_the_milestone_stays_until_its_statement_changes(project, editor):
    late = f"{GOOD}int(\n    'x')\n"
    project.write("run.py", late)
    editor.open("run.py")
    await analyze(editor, "run.py")
    ((line, message),) = errors(editor)
    assert (line, message.partition(":")[0]) == (4, "ValueError")

    for lines in (1, 2):
        await save(editor, "more = 1\n" * lines + late, is_run=True)
        assert errors(editor) == [
            (4 + lines, f"{message} (from your last run; runs on save end before this line)")
        ]
        status = editor.status["run.py"]
        assert (status.errors, status.stale, status.due) == (1, None, False)

    await save(editor, late.replace("'x'", "'1'"), is_run=True)
    assert (errors(editor), editor.status["run.py"].due) == ([], True)
    await analyze(editor, "run.py")
    assert (errors(editor), editor.status["run.py"].due) == ([], False)
