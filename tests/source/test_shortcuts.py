"""After any edits, what is found from the edited parts alone is what a parse of the whole file gives."""

import ast
import random
from dataclasses import replace

import pytest

from qdqlint.report import Conversion, Error, Layer, Location, Report
from qdqlint.report.conversion import Inputs
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.settings import Settings
from qdqlint.source.alignment import Alignment
from qdqlint.source.anchors import Anchors
from qdqlint.source.folding import Folding
from qdqlint.source.ranges import span_of
from qdqlint.source.text import Source

SIMPLE = [
    *["self.a{n} = f({n})", "x = g{n}(x)  # é{n}", "x = relu(x)", "x=relu(x)", "", "# note {n}"],
    *["a{n} = f('#🙂'); self.b = g({n})", "self.c{n} = f(\n    {n},\n    g(),\n)", "y{n} = 1; \\\nz = f()"],
    *['"""\nx = relu(x)\n# text {n}\n"""', "f({n})  # qdqlint: ignore", "if x{n}: f({n})"],
]
COMPOUND = [
    ["class A{n}:"],
    ["@wraps({n})\n@other\ndef f{n}():"],
    ["if a{n}:", "elif b{n}:", "else:"],
    ["try:", "except E{n}:", "finally:"],
    ["for i in f({n}):"],
]
TYPED = [" ", "  # c", "\n", "\n# c\n", "\n\n", "x", "(", ")", "\\", '"""', "\n@d", "\nelse:", ";", "    "]


def statements(rng, depth=0):
    for _ in range(rng.randint(1, 9 - 2 * depth)):
        n = rng.randrange(10_000)
        if depth < 2 and rng.random() < 0.25:
            for header in rng.choice(COMPOUND):
                yield from header.format(n=n).split("\n")
                yield from ("    " + line for line in [*statements(rng, depth + 1), "pass"])
        else:
            yield from rng.choice(SIMPLE).format(n=n).split("\n")


def edited(rng, text):
    keeps_meaning = rng.random() < 0.5
    for _ in range(rng.randint(1, 4)):
        lines = text.split("\n")
        at, other = rng.randrange(len(lines)), rng.randrange(len(lines))
        line, column = lines[at], rng.choice([0, len(lines[at]), rng.randint(0, len(lines[at]))])
        reformatted = [
            [line.replace("(", "(\n", 1)],
            [line.replace("=", " = ").replace("  =  ", "=")],
            [line + "  # qdqlint: ignore"],
            ["", "# new", line],
            [line.replace("; ", "\n" + line[: len(line) - len(line.lstrip())])],
        ]
        changed = [[], [line, line], [lines[other], line], [line[4:]], [line[:column] + line[column + 1 :]]]
        changed += [[line[:column] + rng.choice(TYPED) + line[column:]]] * 3
        lines[at : at + 1] = rng.choice(reformatted if keeps_meaning else changed)
        text = "\n".join(lines)
    return text


def pairs(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text = "\n".join([*statements(rng), *statements(rng), "last = f()", ""])
        old = Source(text)
        for _ in range(4):
            yield old, Source(edited(rng, text).replace("\n", rng.choice(["\n", "\r\n"])))


def locations(source):
    calls = source.calls_by_end.items()
    exact = [Location("m.py", call.func.end_lineno, end) for end, call in calls]
    return exact + [Location("m.py", line) for line in sorted({each.line for each in exact})]


def dump(source):
    try:
        return ast.dump(ast.parse(source.text))
    except SyntaxError:
        return None


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("seed", range(4))
def test_meaning_spans_and_comments_are_those_of_the_whole_text(seed):
    for old, new in pairs(seed):
        carried, tree = Anchors(old, new), dump(new)
        assert carried.same_meaning == (tree == dump(old))
        # Code that an edit has put into a string keeps its underline.
        if tree is None or new.text.count('"""') != old.text.count('"""'):
            continue
        for location in locations(old):
            moved = carried.move(location)
            assert moved or not carried.same_meaning
            assert carried.span(location) == (moved and span_of(new, moved))
        for line in range(1, len(new.lines) + 1):
            source, there = carried.stand_in(line)
            assert source.code_end(there).column == new.code_end(line).column
            assert source.ignores(there, "x") == new.ignores(line, "x")


@pytest.mark.parametrize("seed", [4])
def test_a_lookup_by_line_finds_what_moving_everything_finds(seed):
    for old, new in pairs(seed):
        hurt = Layer("", "linear", True, local=Error(1.0))
        layers = tuple(replace(hurt, fqn=f"l{n}", definition=each) for n, each in enumerate(locations(old)))
        conversion = Conversion("pt2e", None, layers=layers, inputs=Inputs("script", 1))
        diagnosis = Diagnosis(Report("m.py", (conversion,), sources={"m.py": old.text}), Settings())
        view, whole = DiagnosisView(diagnosis, {"m.py": new}.get), DiagnosisView(diagnosis, {"m.py": new}.get)
        lines = {layer.fqn: whole.line_of(layer.definition, "m.py") for layer in layers}
        for line in range(1, len(new.lines) + 1):
            found = {layer.fqn for _, layer in view.layers_on("m.py", line)}
            assert found == {name for name, each in lines.items() if each == line}
            diagnostics = [each for each in whole.diagnostics if each.line == line]
            assert view.diagnostics_on("m.py", range(line, line + 1)) == diagnostics


def test_edits_far_apart_leave_little_to_parse():
    lines = ["class Net:", "    def __init__(self):", *(f"        self.l{n} = f({n})" for n in range(1000))]
    old = Source("\n".join(lines))
    for at in (900, 500, 100):
        lines.insert(at, "        added = 1")
    new = Source("\n".join(lines))
    assert len(Folding(old, new, Alignment(old.lines, new.lines)).new.tree.body[0].body[0].body) < 20


def test_a_line_that_moved_far_does_not_take_the_others_with_it():
    old = [f"l{n} = f()" for n in range(101)]
    new = ["first", old[50], *old[1:50], *old[51:100], "last"]
    alignment = Alignment(old, new)
    assert all(new[alignment.new_line(n + 1) - 1] == old[n] for n in range(1, 100) if n != 50)


def test_an_underline_stays_on_its_word_while_the_text_does_not_parse():
    old = Source("self.a = f()\nself.b = g()\n")
    span = Anchors(old, Source("def (\n" + old.text)).span(Location("m.py", 2, (2, 12)))
    assert (span.start.line, span.start.column, span.end.column) == (3, 0, 6)
