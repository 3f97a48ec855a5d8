"""`qdqlint report` on a real script, with the numbers that it draws checked against plain torch."""

import base64
import json
import re
import struct

import pytest
import torch

from qdqlint.cli.main import main
from qdqlint.worker.compare.distribution import Extremes


def unpacked(data):
    return list(struct.unpack(f"<{len(data) // 2}h", data))


def test_the_distribution_agrees_with_torch():
    torch.manual_seed(0)
    batches = [torch.randn(2, 130, 5) * torch.arange(1.0, 131).view(-1, 1) for _ in range(3)]
    values, extremes = torch.cat(batches), Extremes()
    for batch in batches:
        extremes.add(batch.amin([0, 2]), batch.amax([0, 2]))
    found = extremes.distribution(values.flatten(), values.min().item(), values.max().item())
    assert unpacked(found.histogram) == values.double().histc(64).tolist()
    groups = values.split(found.channels_per_group, dim=1)
    expected = [bound.item() for group in groups for bound in group.aminmax()]
    unit = values.abs().max().item() / 32767
    assert len(groups) <= 64
    assert [each * unit for each in unpacked(found.channel_ranges)] == pytest.approx(expected, abs=unit)


def test_tensors_without_channels_or_without_a_range():
    extremes = Extremes()
    for length in (3, 4):
        extremes.add(torch.ones(length), torch.ones(length))
    constant = extremes.distribution(torch.ones(14), 1.0, 1.0)
    assert (unpacked(constant.histogram), constant.channel_ranges) == ([14] + [0] * 63, b"")
    assert extremes.distribution(torch.tensor([1.0, torch.nan]), 1.0, 1.0) is None


@pytest.mark.system
def test_a_search_is_drawn_and_nothing_is_edited(project, monkeypatch):
    project.copy("weight_range")
    before = {path: path.read_bytes() for path in project.root.glob("*.py")}
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")
    monkeypatch.setattr("qdqlint.cli.running.Workers", lambda warm: project.workers)
    monkeypatch.setattr(project.workers, "close", lambda: None)
    monkeypatch.chdir(project.root)

    def written(*flags):
        assert main(["report", "quantize.py", "-o", "out.html", *flags]) == 0
        page = (project.root / "out.html").read_text(encoding="utf-8")
        return json.loads(re.search(r'type="application/json">(.*)</script>', page)[1])["runs"][0]

    run = written("--target-sqnr", "25")
    start, *tried = run["search"]["points"]
    assert start["sqnr_db"] < 25
    assert [point["sqnr_db"] >= 25 for point in tried if point["chosen"]] == [True]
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
