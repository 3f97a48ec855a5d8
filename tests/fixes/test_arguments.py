"""Configs that are plain arguments of a call, as text before and after."""

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import NONE, Code
from qdqlint.fixes.dialects.arguments import update_arguments
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.report import ConfigSource, Conversion, Layer, Report
from qdqlint.rules.fix_types import Parameter, SetConfig
from tests.fixes.edited import LAYOUTS, PATH, builder_for, place, text_after

SKIP = Parameter("shrink", 1, "skip")
BITS = Parameter("shrink", None, "bits")
NAMES, ENTRIES, VALUE = {SKIP: ["head"]}, {BITS: {"head": Code("8")}}, {BITS: Code("8")}


def edits(text, updates, function="shrink"):
    conversion = Conversion("toy", None, config=ConfigSource("toy", used=place(text, function)))
    builder = builder_for(text)
    update_arguments(ConfigChange(SetConfig(0), Report(PATH, (conversion,)), builder, None), updates)
    return builder.finish()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("updates", "before", "after"),
    [
        (NAMES, "shrink(m)", 'shrink(m, skip=["head"])'),
        (NAMES, "shrink(m, None)", 'shrink(m, ["head"])'),
        (NAMES, "shrink(m, skip=[])", 'shrink(m, skip=["head"])'),
        (NAMES, "shrink(m, ['a'])", "shrink(m, ['head', 'a'])"),
        (NAMES, 'shrink(m, "a")', 'shrink(m, ["a", "head"])'),
        (NAMES, 'shrink(m, ("a", "b"))', 'shrink(m, [*("a", "b"), "head"])'),
        (NAMES, "shrink(m, names())", 'shrink(m, [*names(), "head"])'),
        (NAMES, "shrink(m, a if fast else b)", 'shrink(m, [*(a if fast else b), "head"])'),
        (NAMES, 'skip = ["a"]\nshrink(m, skip)', 'skip = ["head", "a"]\nshrink(m, skip)'),
        (NAMES, "skip = None\nshrink(m, skip)", 'skip = None\nshrink(m, ["head"])'),
        (NAMES, "skip = []\nskip += a\nshrink(m, skip)", 'skip = []\nskip += a\nshrink(m, [*skip, "head"])'),
        (
            NAMES,
            "skip = []\ndef f(skip):\n    shrink(m, skip)",
            'skip = []\ndef f(skip):\n    shrink(m, [*skip, "head"])',
        ),
        (
            NAMES,
            "def f():\n    skip = []\nshrink(m, skip)",
            'def f():\n    skip = []\nshrink(m, [*skip, "head"])',
        ),
        (
            NAMES,
            'if x:\n    shrink(m, [\n        "a",  # Why.\n    ])',
            'if x:\n    shrink(m, [\n        "head",\n        "a",  # Why.\n    ])',
        ),
        (
            NAMES,
            "if x:\n    shrink(\n        m,\n    )  # Why.",
            'if x:\n    shrink(\n        m,\n        skip=["head"],\n    )  # Why.',
        ),
        (
            NAMES,
            "if x:\n    shrink(m, [  # None yet.\n    ])",
            'if x:\n    # None yet.\n    shrink(m, ["head"])',
        ),
        (ENTRIES, "shrink(m, bits={})", 'shrink(m, bits={"head": 8})'),
        (ENTRIES, 'shrink(m, bits={"a": 2})', 'shrink(m, bits={"head": 8, "a": 2})'),
        (ENTRIES, 'shrink(m, bits={"head": 2})  # Why.', 'shrink(m, bits={"head": 8})  # Why.'),
        (ENTRIES, "shrink(m, bits={**usual})", 'shrink(m, bits={**usual, "head": 8})'),
        (ENTRIES, "shrink(m, bits=dict(a=2))", 'shrink(m, bits={**dict(a=2), "head": 8})'),
        (VALUE, "shrink(m, bits=4)", "shrink(m, bits=8)"),
        (VALUE, "bits = 4\nshrink(m, bits=bits)", "bits = 4\nshrink(m, bits=8)"),
        (NAMES | VALUE, "shrink(m)", 'shrink(m, skip=["head"], bits=8)'),
        (NAMES | VALUE, "shrink(m, names)", 'shrink(m, [*names, "head"], bits=8)'),
        (NAMES | {BITS: {}}, "shrink(m, [], **rest)", 'shrink(m, ["head"], **rest)'),
        (
            {BITS: {"head": Code.imported("toy", "INT8"), "tail": NONE}},
            'import toy\nbits = {"a": 2}\nshrink(m, bits=bits)',
            'import toy\nfrom toy import INT8\nbits = {"head": INT8, "tail": None, "a": 2}\n'
            "shrink(m, bits=bits)",
        ),
    ],
)
def test_an_argument_is_updated_once(updates, before, after, layout):
    before, after = layout(f"{before}\n"), layout(f"{after}\n")
    assert text_after(edits(before, updates)) == after
    assert edits(after, updates) == []


def test_a_function_is_known_under_an_alias():
    text = "from toy import shrink as small\nsmall(m)\n"
    assert text_after(edits(text, VALUE, "small")) == text.replace("(m)", "(m, bits=8)")


def test_empty_updates_need_no_call_to_edit():
    assert edits("library(m)\n", {SKIP: [], BITS: None}, "library") == []


@pytest.mark.parametrize(
    ("text", "function", "reason"),
    [
        ("shrink(m, **options)", "shrink", "the arguments of shrink are unpacked"),
        ("shrink(*arguments)", "shrink", "the arguments of shrink are unpacked"),
        ("library(m, [])", "library", "a library calls shrink"),
    ],
)
def test_arguments_that_are_hidden_are_given_as_code_to_paste(text, function, reason):
    with pytest.raises(NotEditableError, match=reason) as caught:
        edits(text, NAMES | {BITS: Code.imported("toy", "INT8")}, function)
    assert caught.value.snippet == 'from toy import INT8\n\nskip=["head"], bits=INT8'


@pytest.mark.parametrize("positions", [{"b": 1}, {"b": 0}, {"b": 9}, {}])
def test_a_fix_finds_its_layers_wherever_it_expects_them(positions):
    layers = (Layer("a", "linear", True), Layer("b", "linear", True))
    report = Report(PATH, (Conversion("toy", None, layers=layers, config=ConfigSource("toy")),))
    fix = SetConfig(0, {"b": ("float",), "gone": ("float",)}, positions=positions)
    assert ConfigChange(fix, report, builder_for(""), None).swaps == [(layers[1], ("float",))]
