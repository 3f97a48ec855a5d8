"""Files that earlier releases wrote open whole. A release adds a folder to `stored/`, and changes none."""

import json
from pathlib import Path

import msgpack
import pytest

from qdqlint.report.baseline import read_baseline
from qdqlint.report.serialization import to_plain
from qdqlint.session.cache import Cache
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.target import Target
from qdqlint.settings import Settings

SCRIPT = "/project/quantize.py"


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


def without_newer_fields(now, then):
    if isinstance(then, dict):
        return {key: without_newer_fields(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_newer_fields(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_a_cache_record(release):
    (entry,) = release.glob("*.record")
    written = msgpack.unpackb(msgpack.unpackb(entry.read_bytes())[2])
    del written["entry"], written["witnessed_at"]  # That time meant nothing to another process.
    written["metadata"], written["signature"] = written.pop("receipt"), written.pop("consent")
    cache = Cache(release)
    record = cache.load(Target(SCRIPT), ())
    assert without_newer_fields(to_plain(record), written) == written
    assert len(record.trials) == 1
    assert cache.scripts_using(SCRIPT) == [SCRIPT]
    assert "low-sqnr" in {finding.code for finding in Diagnosis(record.report, Settings()).findings}


def test_a_baseline(release):
    data = (release / "baseline.json").read_bytes()
    (written,), (run,) = json.loads(data)["runs"], read_baseline(data)
    assert run.sqnr_db == written["output"]["sqnr_db"]
    assert run.layers == {layer["fqn"]: layer["local_sqnr_db"] for layer in written["layers"]}
    assert len(run.layers) == 2
