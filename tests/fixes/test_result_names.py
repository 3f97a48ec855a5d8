"""`$result` in an `InsertCall`, as text before and after."""

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Report
from qdqlint.rules.fix_types import InsertCall
from tests.fixes.edited import PATH, builder_for, place


def edited(text):
    fix = InsertCall(0, "Insert", place(text, "convert"), "$result.eval()", after=True)
    (edit,) = edits_for(fix, Report(PATH), builder_for(text))
    return edit.after


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("small = convert(net)", "small"),
        ("self.small: Module = convert(net)", "self.small"),
        ("convert(net, inplace=True)", "net"),
    ],
)
def test_the_result_is_what_is_assigned_or_changed_in_place(statement, name):
    assert edited(f"{statement}\n") == f"{statement}\n{name}.eval()\n"


@pytest.mark.parametrize("statement", ["size = size_of(convert(net))", "a, b = convert(net)"])
def test_a_result_without_a_name_is_refused(statement):
    with pytest.raises(NotEditableError, match="has no name"):
        edited(f"{statement}\n")
