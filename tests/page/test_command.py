"""`qdqlint report`."""

import base64
import subprocess
import sys

import pytest

from qdqlint.cli.main import main
from tests.page.reports import data_of, unpacked


def best_of(page):
    (best,) = (plan for plan in data_of(page)["runs"][0]["plans"] if plan["isBest"])
    return best


@pytest.mark.recorded
def test_the_best_fix_is_measured_on_request_and_its_patch_gives_it(project, report):
    script = project.copy("weight_range").root / "quantize.py"
    original = script.read_text()
    assert not best_of(report())["isMeasured"]
    best = best_of(report("--verify-fixes"))
    assert (best["isMeasured"], best["effect"].startswith("output 16.1 → ")) == (True, True)
    assert script.read_text() == original

    subprocess.run(["sh"], input=best["patchCommand"], text=True, check=True)
    assert script.read_text() == original.replace("_config())", "_config(is_per_channel=True))")
    assert best["fixCommand"] == "qdqlint fix quantize.py"


@pytest.mark.recorded
def test_a_failure_is_written_above_the_cached_results(project, report):
    project.copy("weight_range")
    report()
    project.write("quantize.py", "raise KeyError('x')\n")
    assert subprocess.run([sys.executable, "-m", "qdqlint", "report", "quantize.py"]).returncode == 2
    data = data_of((project.root / "report.html").read_text(encoding="utf-8"))
    assert (data["failure"]["message"], data["failure"]["isOfOtherRun"]) == ("KeyError: 'x'", True)
    assert (data["stale"], data["runs"][0]["headline"][0]) == ("quantize.py changed", "output 16.1 dB")


@pytest.mark.recorded
def test_a_search_is_drawn_and_nothing_is_edited(project, report):
    project.copy("weight_range")
    before = {path: path.read_bytes() for path in project.root.glob("*.py")}

    def written(*flags):
        return data_of(report(*flags))["runs"][0]

    run = written("--target-sqnr", "25")
    start, *tried = run["search"]["points"]
    assert start["sqnr"] < 25
    assert [point["sqnr"] >= 25 for point in tried if point["isChosen"]] == [True]
    worst = max(run["layers"], key=lambda layer: layer["impact"] or 0)
    (weight,) = (tensor for tensor in worst["tensors"] if tensor["role"] == "weight")
    assert len(unpacked(base64.b64decode(weight["channelRanges"]))) == 2 * weight["channels"]
    assert written()["search"] == run["search"]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-o", "missing/out.html"], "there is no folder"),
        (["-o", "."], "not a regular file"),
        (["-o", "quantize.py"], "is a Python file"),
        (["--target-sqnr", "nan"], "finite"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(tmp_path, monkeypatch, capsys, flags, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quantize.py").write_text("open('ran', 'w')")
    assert main(["report", "quantize.py", *flags]) == 2
    assert reason in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["quantize.py"]
