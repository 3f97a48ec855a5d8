"""Layers are defined on lines that look alike, and an edit must not mix them up."""

import pytest

from qdqlint.report import Location
from qdqlint.source.anchors import anchors
from qdqlint.source.text import Source

LINES = ["a = 1; self.fc1 = nn.Linear(8, 8)", "b = 2; self.fc2 = nn.Linear(8, 8)", "", "done()"]


@pytest.mark.parametrize(
    "edited",
    [
        ["log(); a = 1; self.fc1 = nn.Linear(8, 8)", *LINES[1:]],
        ["self.fc1 = nn.Linear(8, 8)", "a = 1; self.fc2 = nn.Linear(8, 8)", "x = 1", *LINES[2:]],
        ["", "x = 1", "self.fc1 = nn.Linear(8, 8)", "self.fc2 = nn.Linear(8, 8)", "done()"],
    ],
)
def test_a_layer_keeps_its_own_name_underlined(edited):
    carrier = anchors(Source("\n".join(LINES)), Source("\n".join(edited)))
    for line in (1, 2):
        start, end = (span := carrier.span(Location("model.py", line, (line, len(LINES[0]))))).start, span.end
        assert edited[start.line - 1][start.column : end.column] == f"self.fc{line}"
