import random
import re

import pytest
from lsprotocol import types

from qdqlint.server.buffer import Buffer

PIECES = ["a", "bc", "é", "🙂", "\f", "\u2028", "\n", "\n", "\r", "\r\n"]


@pytest.mark.parametrize(("encoding", "width"), [("utf-8", 1), ("utf-16-le", 2), ("utf-32-le", 4)])
def test_changes_by_position_give_the_text_that_changes_by_offset_give(encoding, width):
    def units(text):
        return len(text.encode(encoding)) // width

    def position(offset):
        lines = re.split(r"\r\n|\r|\n", text[:offset])
        return types.Position(len(lines) - 1, units(lines[-1]))

    rng = random.Random(0)
    text, buffer = "", Buffer("", units)
    for _ in range(2000):
        offsets = [at for at in range(len(text) + 1) if at == 0 or text[at - 1 : at + 1] != "\r\n"]
        start, end = sorted(rng.choices(offsets, k=2))
        typed = "".join(rng.choices(PIECES, k=rng.randrange(8)))
        buffer.apply(
            types.TextDocumentContentChangePartial(types.Range(position(start), position(end)), typed)
        )
        text = text[:start] + typed + text[end:]
        assert buffer.text == text


def test_a_position_past_the_end_stands_for_the_end():
    buffer = Buffer("ab\r\ncd", len)
    span = types.Range(types.Position(0, 99), types.Position(9, 0))
    buffer.apply(types.TextDocumentContentChangePartial(span, "!"))
    assert buffer.text == "ab!"
