"""What is past a limit is refused at once, by name."""

import os

import msgpack
import pytest

from qdqlint.report import Report, messages
from qdqlint.report.messages import Results, RunMetadata, decode, encode
from qdqlint.report.size_limits import MOST_SOURCE_BYTES
from qdqlint.session.disk import on_disk


@pytest.mark.parametrize("name", ["quantize.py", "tables.py"])
@pytest.mark.no_torch
def test_a_source_file_that_is_too_large(project, name):
    project.write("quantize.py", "import tables\n")
    project.write(name, "x = 1\n" * (MOST_SOURCE_BYTES // 4))
    message = project.analyze().failed.failure.message
    assert message.endswith(f"{name} has 12.0 MB, and qdqlint takes at most 8 MB.")


def test_a_pipe_is_no_source(tmp_path):
    os.mkfifo(tmp_path / "model.py")
    assert on_disk(str(tmp_path / "model.py")) is None


def test_a_report_that_is_too_large_becomes_a_failure(monkeypatch):
    monkeypatch.setattr(messages, "MOST_MESSAGE_BYTES", 1 << 20)
    results = Results(Report("a.py", sources={"a.py": "#" * (2 << 20)}), RunMetadata(), final=True)
    sent = decode(encode(results, msgpack.packb), msgpack.unpackb)
    assert sent.final
    assert "The report has 2.0 MB, and qdqlint takes at most 1 MB." in sent.report.failure.message
