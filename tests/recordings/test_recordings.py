"""The recordings are what the worker gives, as closely as two CPUs agree."""

import array
import dataclasses
import math
import os
import platform
import re

import pytest

from qdqlint.report.scratch import with_scratch
from qdqlint.report.serialization import to_plain
from qdqlint.session.target import environment, interpreter
from tests.project import diagnostics_of
from tests.recordings import replay
from tests.recordings.recording import FOLDER, Recording

PATHS = sorted(FOLDER.rglob("*.json"))
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)( dB)?")
_TOLERANCES = {
    "_db": {"abs_tol": 0.3},
    "zero_point": {"abs_tol": 1},
    "clipped": {"abs_tol": 0.001},
    "clipping_share": {"abs_tol": 0.1},
    "_share": {"abs_tol": 0.02},
    "impact": {"abs_tol": 0.02},
    ".noise": {"rel_tol": 0.5},  # Of one input, where a single flipped rounding shows.
    "": {"rel_tol": 0.05, "abs_tol": 1e-9},
}
"""By the end of a field's name: about twice what other kernels change. Other integers have to be equal."""
_FLOAT_NOISE_DB = 100
"""Above this, two stages differ only by the order of their arithmetic, which is the CPU's."""
_DRAWS_ALIKE = platform.machine() == "x86_64" and os.environ.get("ATEN_CPU_CAPABILITY") != "default"
_FROM_PROBES = ("impact", "impact_share", "alone_sqnr_db", "alone_is_exact", "output_sqnr_db")
"""Without AVX2, `randn` differs in its last bits. Probes are seeded from the data, so they are others."""


def differences(then, now, where=""):
    """Of plain data. Each names its place and both values."""
    if isinstance(then, dict) and isinstance(now, dict) and then.keys() == now.keys():
        return [found for key in then for found in differences(then[key], now[key], f"{where}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        pairs = enumerate(zip(then, now, strict=True))
        return [found for index, pair in pairs for found in differences(*pair, f"{where}[{index}]")]
    return [] if is_close(then, now, where) else [f"{where}: recorded {then!r}, now {now!r}"]


def is_close(then, now, where):
    if where.endswith(_FROM_PROBES) and not _DRAWS_ALIKE:
        return type(then) is type(now)
    if isinstance(then, bytes) and isinstance(now, bytes) and len(then) == len(now):
        then, now = array.array("h", then), array.array("h", now)
        return math.dist(then, now) <= 0.01 * math.hypot(*then)
    if {type(then), type(now)} <= {int, float}:
        if where.endswith("_db") and min(then, now) > _FLOAT_NOISE_DB:
            return True
        ending = next(filter(where.endswith, _TOLERANCES))
        if ending or float in (type(then), type(now)):
            return math.isclose(then, now, **_TOLERANCES[ending])
    return then == now


def comparable(recording, root):
    """With the numbers that the script printed set apart from its words."""
    output = recording.output_in(root)
    numbers = [{"printed_db" if unit else "printed": float(each)} for each, unit in _NUMBER.findall(output)]
    return {"words": _NUMBER.sub("#", output), "numbers": numbers, **to_plain(recording.results_in(root))}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_worker_still_gives_what_was_recorded(project, path):
    recorded, root, settings = Recording.read(path), str(project.root), project.session().settings
    for name, text in recorded.sources(root).items():
        project.write(name, text)
    with with_scratch(recorded.request_in(root)) as request:
        now = replay.record(project.workers, request, interpreter(settings), environment(settings))
    found = differences(comparable(recorded, root), comparable(now, root))
    assert not found, "\n".join(["If this is meant, run `scripts/test --record`.", *found])


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("fqn", lambda name: f"{name}s"),
        ("quantized", lambda _: False),
        ("macs", lambda count: count + 1),
        ("weight", lambda _: None),
        ("candidates", lambda candidates: candidates[1:]),
        ("local", lambda error: dataclasses.replace(error, sqnr_db=error.sqnr_db + 0.5)),
        ("local", lambda error: dataclasses.replace(error, mse=error.mse * 1.1)),
    ],
)
@pytest.mark.recorded
def test_a_changed_field_or_figure_is_a_difference(project, field, change):
    layer = project.copy("weight_range").run().layers_by_name()["blocks.1.expand"]
    changed = dataclasses.replace(layer, **{field: change(getattr(layer, field))})
    (found,) = differences(to_plain(layer), to_plain(changed))
    assert found.startswith(f".{field}")


@pytest.mark.recorded
def test_a_recording_answers_only_for_the_text_and_the_settings_that_it_was_made_with(project, monkeypatch):
    assert diagnostics_of(project.copy("weight_range").analyze())
    monkeypatch.delenv("QDQLINT_TEST_RECORD", raising=False)
    with pytest.raises(replay.NotRecordedError):
        project.analyze(batches=3)
    project.replace("model.py", "*= 60", "*= 61")
    with pytest.raises(replay.NotRecordedError):
        project.analyze()
