import json
import re
import subprocess

import pytest

from tests.project import printed_sqnr


@pytest.mark.parametrize("answers", ["real", pytest.param("recorded", marks=pytest.mark.recorded)])
def test_check_then_the_cache_then_fix(project, qdqlint, answers):
    project.copy("weight_range")
    model = project.root / "model.py"

    first = qdqlint("check", "quantize.py", "--format", "json")
    document = json.loads(first.stdout)
    assert (first.returncode, document["schema"], document["cached"]) == (1, 1, False)
    (run,) = document["runs"]
    assert run["flow"] == "pt2e"
    assert run["output"]["sqnr_db"] == pytest.approx(printed_sqnr(first.stderr), abs=0.1)
    layer = next(each for each in run["layers"] if each["fqn"] == "blocks.1.expand")
    assert (layer["op"], layer["quantized"]) == ("conv2d", True)
    assert layer["definition"] == {"path": str(model), "line": 8}
    assert layer["calls"] == [{"path": str(model), "line": 12}]
    assert "int8 per-channel" in [each["name"] for each in layer["candidates"]]
    assert document["diagnostics"][0]["layers"] == ["blocks.1.expand"]

    model.write_text("# A comment changes nothing but the lines.\n" + model.read_text())
    second = qdqlint("check", "quantize.py")
    assert second.returncode == 1
    assert "model.py:9:9: warning[low-sqnr] blocks.1.expand" in second.stdout
    assert "|         ^^^^^^^^^^^\n" in second.stdout
    assert "(cached just now)" in second.stdout
    best = run["best_fix"]
    assert best["title"].startswith("Use per-channel weights for all layers (estimate: output 16.1 → about ")
    assert document["diagnostics"][0]["fixes"][0]["title"] == best["title"]
    assert f"\nBest fix: {best['title']}\n" in second.stdout
    assert best["command"] == "qdqlint fix quantize.py"
    assert "output SQNR" not in second.stderr
    imported = re.findall(r"\| +(\S+)$", second.stderr, re.MULTILINE)
    assert ("qdqlint.rules" in imported, "torch" in imported) == (True, False)

    before = (project.root / "quantize.py").read_text()
    fix = qdqlint("fix", "quantize.py", "--target-sqnr", "25", "--diff")
    assert fix.returncode == 0
    assert (project.root / "quantize.py").read_text() == before
    subprocess.run(["git", "apply"], input=fix.stdout, text=True, cwd=project.root, check=True)
    project.analyze()
    assert project.printed_sqnr() >= 25


@pytest.mark.no_torch
def test_a_module_gets_its_arguments_and_a_failure_is_status_2(project, qdqlint):
    project.write("tool/__init__.py", "")
    project.write("tool/__main__.py", "import sys\nprint('noise')\nraise KeyError(sys.argv[1:])\n")
    result = qdqlint("check", "-m", "tool", "--format", "json", "--", "--size", "3")
    (error,) = json.loads(result.stdout)["diagnostics"]
    assert result.returncode == 2
    assert (error["code"], error["line"], error["message"]) == (
        "script-error",
        3,
        "KeyError: ['--size', '3']",
    )


@pytest.mark.no_torch
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["check"], "either a SCRIPT or -m MODULE"),
        (["check", "missing.py"], "missing.py is not a file"),
        (["check", "idle.py", "--timeout", "-1"], "must be above 0"),
        (["check", "idle.py", "--python", "no/python"], "Cannot start"),
        (["fix", "idle.py", "--target-sqnr", "20"], "converted no model"),
    ],
)
def test_bad_usage_names_its_cause(project, qdqlint, arguments, complaint):
    project.write("idle.py", "")
    result = qdqlint(*arguments)
    assert result.returncode == 2
    assert complaint in result.stdout + result.stderr


@pytest.mark.no_torch
def test_a_comment_cannot_hide_that_the_script_failed(project, qdqlint):
    project.write("quantize.py", "raise ValueError('no data')  # qdqlint: ignore\n")
    done = qdqlint("check", "quantize.py")
    assert done.returncode == 2
    assert "error[script-error] ValueError: no data" in done.stdout
