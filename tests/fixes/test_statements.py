"""`InsertCall` and `MoveCall`, as text before and after."""

import ast

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Location, Report
from qdqlint.rules.fix_types import InsertCall, MoveCall, Parameter
from tests.fixes.edited import LAYOUTS, PATH, builder_for, place, script, text_after

MODEL = Parameter("prepare", 0, "model")
in_every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def edits(fix, ran, now=None):
    return edits_for(fix, Report(PATH), builder_for(ran, now))


def insertion(text, function="prepare", code="$argument.eval()", **options):
    return InsertCall(0, "Insert", place(text, function), code, MODEL, **options)


def move(text, after=False):
    """Of `seed` to before or after `prepare`."""
    return MoveCall(0, "Move", place(text, "seed"), place(text, "prepare"), after)


def versions(diff):
    """The text without the lines that end in ` #+`, and without those that end in ` #-`."""
    lines = script(diff).splitlines(keepends=True)
    return [
        "".join(line.replace(f" #{own}\n", "\n") for line in lines if not line.endswith(f" #{other}\n"))
        for own, other in ("-+", "+-")
    ]


INSERTIONS = {
    "before": (
        {},
        """
        net = Net()
        net.eval() #+
        prepared = prepare(net)
        """,
    ),
    "above the statement's comments": (
        {},
        """
        def main():
            self.net = Net()
            self.net.eval() #+
            # Why.
            # And how.
            return prepare(model=self.net)  # Last.
        """,
    ),
    "after a call of several lines": (
        {"after": True},
        """
        for name in nets:
            if name:
                prepare(
                    nets[name],  # This one.
                )  # In place.
                nets[name].eval() #+
        """,
    ),
    "before a copy is made": (
        {},
        """
        net.eval() #+
        prepared = prepare(copy.deepcopy(net).cpu())
        """,
    ),
    "below a comment that ends in a backslash": (
        {},
        """
        net = Net()  # From C:\\
        net.eval() #+
        prepare(net)
        """,
    ),
    "a block, with its imports": (
        {"code": "with torch.no_grad():\n    fold($argument)", "imports": ("torch", "tools:fold")},
        """
        import os
        import torch #+
        from tools import fold #+
        def main(net):
            with torch.no_grad(): #+
                fold(net) #+
            prepare(net)
        """,
    ),
    "without an import that is there": (
        {"code": "torch.nn.init.ones_($argument.weight)", "imports": ("torch.nn",)},
        """
        import torch.nn
        torch.nn.init.ones_(net.weight) #+
        prepare(net)
        """,
    ),
    "under an alias": (
        {"function": "ready"},
        """
        from library import prepare as ready
        net.eval() #+
        ready(net)
        """,
    ),
}


@in_every_layout
@pytest.mark.parametrize(("options", "diff"), INSERTIONS.values(), ids=INSERTIONS)
def test_a_call_is_inserted_once(options, diff, layout):
    before, after = map(layout, versions(diff))
    fix = insertion(before, **options)
    assert text_after(edits(fix, before)) == after
    assert edits(fix, before, now=after) == []


def test_a_call_is_inserted_where_its_statement_has_gone_since_the_run():
    ran, now = "prepare(net)\n", "def main():\n    log()\n    prepare(net)\n"
    assert text_after(edits(insertion(ran), ran, now)) == now.replace("log()", "log()\n    net.eval()")


def test_a_line_without_a_call_can_take_one_too():
    fix = InsertCall(None, "Seed", Location(PATH, 1), "seed(0)", after=True)
    assert text_after(edits(fix, "size = 8\n")) == "size = 8\nseed(0)\n"


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("a = 1; prepare(net)", {}, "not a simple statement"),
        ("prepare(net); a = 1", {"after": True}, "not a simple statement"),
        ("if fast: prepare(net)", {}, "not a simple statement"),
        ("if fast: \\\n    prepare(net)", {}, "not a simple statement"),
        ("with prepare(net):\n    pass", {}, "not a simple statement"),
        ("nets = [prepare(net) for net in nets]", {}, "not a simple statement"),
        ("later = lambda: prepare(net)", {}, "not a simple statement"),
        ("net = prepare(net) if fast else net", {}, "only under a condition"),
        ("fast and prepare(net)", {}, "only under a condition"),
        ("def f():\n    return prepare(net)", {"after": True}, "nothing runs after"),
        ("prepare(load())", {}, "has no name"),
        ("prepare(*arguments)", {}, "has no name"),
        ("quantize(config, net)", {"function": "quantize"}, "a library calls prepare"),
    ],
)
def test_an_unsafe_insertion_is_given_as_code_to_paste(text, options, reason):
    with pytest.raises(NotEditableError, match=reason) as caught:
        edits(insertion(text, code="fold($argument)", imports=("tools:fold",), **options), text)
    assert caught.value.snippet == "from tools import fold\n\nfold(model)"


@pytest.mark.parametrize(("now", "reason"), [("\n", "no longer there"), ("prepare(net)\n(", "as Python")])
def test_an_insertion_needs_its_statement_in_a_text_that_parses(now, reason):
    ran = "prepare(net)\n"
    with pytest.raises(NotEditableError, match=reason):
        edits(insertion(ran), ran, now)


MOVES = {
    "up": (
        False,
        """
        seed(0) #+
        prepare(net)
        calibrate(net)
        seed(0) #-
        """,
    ),
    "down": (
        True,
        """
        seed(0) #-
        log()
        prepare(net)
        seed(0) #+
        """,
    ),
    "with its comments, and above those of the target": (
        False,
        """
        def main():
            net = Net()
            # Repeatable. #+
            seed( #+
                0,  # Any. #+
            )  # Last. #+
            # Observers.
            prepare(net)

            # Repeatable. #-
            seed( #-
                0,  # Any. #-
            )  # Last. #-
            return net
        """,
    ),
    "past the whole block of the target": (
        True,
        """
        if ready:
            seed(0) #-
            with no_grad():
                prepare(net)
                calibrate(net)  # Slow.
            seed(0) #+
        done()
        """,
    ),
    "with a string of several lines": (
        False,
        '''
        if ready:
            seed("""a #+
        # b""") #+
            prepare(net)
            seed("""a #-
        # b""") #-
        ''',
    ),
    "before the model is given its own name again": (
        False,
        """
        net.seed() #+
        net = prepare(net)
        net.seed() #-
        """,
    ),
    "without the file's first lines": (
        True,
        """
        #!/usr/bin/env python
        # coding: utf-8
        seed(0) #-
        prepare(net)
        seed(0) #+
        """,
    ),
}


@in_every_layout
@pytest.mark.parametrize(("is_after", "diff"), MOVES.values(), ids=MOVES)
def test_a_call_is_moved(is_after, diff, layout):
    before, after = map(layout, versions(diff))
    assert text_after(edits(move(before, is_after), before)) == after
    assert edits(move(after, is_after), after) == []


@pytest.mark.parametrize(("is_after", "diff"), MOVES.values(), ids=MOVES)
def test_a_move_is_not_made_twice_from_the_results_of_one_run(is_after, diff):
    before, after = versions(diff)
    assert edits(move(before, is_after), before, now=after) == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("prepare(net)\nif fast:\n    seed(0)", "leave its block"),
        ("def f():\n    prepare(net)\nseed(0)", "leave its block"),
        ("prepare(net)\nseed(0); log()", "not a simple statement"),
        ("log(); prepare(net)\nseed(0)", "more than one statement"),
        ("log(); \\\nprepare(net)\nseed(0)", "more than one statement"),
        ("prepare(net)\nn = 3\nseed(n)", "both depend on `n`"),
        ("prepare(net)\nlog(state)\nstate = seed(0)", "both depend on `state`"),
        ("prepare(net)\nself.n += 1\nseed(self.n)", "both depend on `self.n`"),
        ("ready = prepare(net)\nready.seed()", "both depend on `ready`"),
        ("net = prepare(net)\nnet = net.seed()", "both depend on `net`"),
        ("prepare(net)\nimport numpy.random\nnumpy.random.seed(0)", "both depend on `numpy`"),
        ("prepare(net)\ndef seed(): pass\nseed()", "both depend on `seed`"),
        ("def f():\n    prepare(net)\n    if done:\n        return\n    seed(0)", "may leave the block"),
        ("def f():\n    prepare(net)\n    return seed(0)", "may leave the block"),
        ("for net in nets:\n    prepare(net)\n    if a: continue\n    seed(0)", "may leave the block"),
    ],
)
def test_a_move_that_could_change_more_than_the_order_is_refused(text, reason):
    ast.parse(text)
    with pytest.raises(NotEditableError, match=reason):
        edits(move(text), text)


def test_a_statement_is_not_moved_to_another_file():
    text = "prepare(net)\nseed(0)\n"
    fix = MoveCall(0, "Move", place(text, "seed"), place(text, "prepare", "/project/other.py"))
    with pytest.raises(NotEditableError, match="leave its block, function or file"):
        edits(fix, text)
