"""`qdqlint report`."""

import base64
import json
import re

import pytest

from qdqlint.cli.main import main
from tests.page.reports import unpacked


@pytest.mark.recorded
def test_a_search_is_drawn_and_nothing_is_edited(project, monkeypatch):
    project.copy("weight_range")
    before = {path: path.read_bytes() for path in project.root.glob("*.py")}
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))
    monkeypatch.chdir(project.root)

    def written(*flags):
        assert main(["report", "quantize.py", "-o", "out.html", *flags]) == 0
        page = (project.root / "out.html").read_text(encoding="utf-8")
        return json.loads(re.search(r'type="application/json">(.*)</script>', page)[1])["runs"][0]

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
