import ast
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdqlint.report import Location
from qdqlint.source.anchors import anchors
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Position, Source, Span
from tests.fixes.dialects import CONFIGS
from tests.fixes.formatting import NEWLINES, reformatted

MODEL = "class Net:\n    def __init__(self):\n        self.a = Linear(1, 2); self.b = Linear(3, 4)\n"
SECOND = Location("model.py", 3, (3, 52))


def underlined(text, location=SECOND):
    source = Source(text)
    moved = anchors(Source(MODEL), source).move(location)
    if not moved:
        return None
    span = span_of(source, moved)
    return span.start.line, text[source.offset(span.start) : source.offset(span.end)]


def test_a_call_is_found_again_after_reformatting():
    assert underlined(MODEL) == (3, "self.b")
    assert underlined(MODEL.replace("; ", "\n\n        ").replace("(3, 4)", "(\n3,\n4)")) == (5, "self.b")


def test_a_line_is_followed_through_text_that_does_not_parse():
    assert underlined("def (\n" + MODEL)[0] == 4


def test_a_deleted_line_takes_its_diagnostic_with_it():
    assert underlined("class Net:\n    def __init__(self):\n") is None


def test_columns_count_characters_and_a_form_feed_ends_no_line():
    source = Source("\f# page\r\nx = '🙂'; y = f()\r\n")
    assert span_of(source, Location("", 2, (2, 19))) == Span(Position(2, 13), Position(2, 14))


def test_an_ignore_comment_names_its_codes_and_is_no_string():
    source = Source("a  # qdqlint: ignore[x, y]\nb  # qdqlint: ignore\nc = '# qdqlint: ignore[x]'\n")
    assert [source.ignores(line, "x") for line in (1, 2, 3)] == [True, True, False]
    assert not source.ignores(1, "z")


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.sampled_from(["", "# note", "pass", "def (", None])), max_size=8
    )
)
def test_a_line_that_was_not_touched_is_found_wherever_it_went(changes):
    old = [f"layer_{index} = build({index})" for index in range(20)]
    new = list(old)
    for position, inserted in changes:
        if inserted is None:
            del new[position % len(new)]
        else:
            new.insert(position, inserted)
    carried = anchors(Source("\n".join(old)), Source("\n".join(new)))
    for line, text in enumerate(old, 1):
        if text in new:
            assert carried.move(Location("", line)).line == new.index(text) + 1


@pytest.mark.parametrize("seed", range(4))
def test_every_call_is_found_again_after_any_reformatting(seed):
    def calls(text):
        found = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        return [Location("", each.func.end_lineno, (each.end_lineno, each.end_col_offset)) for each in found]

    rng = random.Random(seed)
    for config in CONFIGS.values():
        old, new = (reformatted(config.text * 2, rng, '"', rng.choice(NEWLINES)) for _ in range(2))
        carried = anchors(Source(old), Source(new))
        assert carried.same_meaning
        assert [carried.move(each) for each in calls(old)] == calls(new), f"{old}\n=====\n{new}"
