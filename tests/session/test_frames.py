"""How a stream is cut must not matter: pipes, ssh and srun each cut it where they like."""

import os
import sys
from dataclasses import replace

import msgpack
import pytest

from qdqlint.report.messages import FrameSplitter, Progress, Request, decode, encode
from qdqlint.session.workers import RunCallbacks, Workers
from tests.scripts.worst import RESULTS

_PIPE_BYTES = 1 << 16


def test_a_frame_is_whole_only_with_the_last_byte_that_was_sent():
    sent, frames = encode(Progress("next"), msgpack.packb), FrameSplitter()
    assert sent.endswith(b"\n")  # srun passes on whole lines only.
    assert frames.feed(sent[:-1]) == []
    (frame,) = frames.feed(sent[-1:])
    assert decode(frame, msgpack.unpackb) == Progress("next")


def test_noise_that_announces_a_huge_frame_does_not_hold_up_the_next():
    frame, frames = encode(Progress("next"), msgpack.packb), FrameSplitter()
    stream = b"hello QDQ1 from a login script\n" + frame
    assert [each for byte in stream for each in frames.feed(bytes([byte]))] == [frame]


@pytest.mark.no_torch
@pytest.mark.parametrize("size", [_PIPE_BYTES - 1, _PIPE_BYTES, _PIPE_BYTES + 1])
def test_a_request_that_ends_where_a_read_does_is_not_taken_for_a_cancel(project, size):
    script, root = project.write("quantize.py", RESULTS), str(project.root)
    request = Request(str(script), root, root, args=("x" * 1000,))
    padding = size - len(encode(request, msgpack.packb))
    request = replace(request, args=(request.args[0] + "x" * padding,))
    assert len(encode(request, msgpack.packb)) == size
    results = Workers(warm=False).run(request, sys.executable, os.environ, RunCallbacks())
    assert results.report.failure is None
