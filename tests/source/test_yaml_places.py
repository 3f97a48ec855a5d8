"""A dead rule in YAML: what is underlined, and how that follows edits."""

import pytest

from qdqlint.report import Conversion, Location, Override, Report
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.settings import Settings
from qdqlint.source.anchors import anchors
from qdqlint.source.yaml_source import source_of

SCRIPT, YAML = "/project/quantize.py", "/project/recipe.yaml"
RECIPE = "stage:\n  Modifier:\n    ignore: [lm_head, head]\n"
HOLDERS = {YAML: "{}", SCRIPT: 'import a\nrecipe = """\n{}"""\nrun(recipe)\n'}


def underlined(path, ran, now=None, pattern="head"):
    """The line and the text of each diagnostic."""
    line = next(number for number, text in enumerate(ran.split("\n"), 1) if "ignore" in text)
    conversion = Conversion("toy", None, overrides=(Override("regex", pattern, Location(path, line)),))
    source = source_of(path, now or ran)
    diagnosis = Diagnosis(Report(SCRIPT, (conversion,), sources={path: ran}), Settings())
    found = DiagnosisView(diagnosis, {path: source}.get).diagnostics
    return [(each.line, source.between(each.span.start, each.span.end)) for each in found]


@pytest.mark.parametrize(
    ("path", "text", "pattern", "expected"),
    [
        (YAML, "ignore: [lm_head, head.0, head]", "head", "head"),
        (YAML, "ignore: head  # Tied.", "head", "head"),
        (YAML, r'{"ignore": ["é", "re:a\\.b"]}', r"re:a\.b", r'"re:a\\.b"'),
        (YAML, "ignore: 'it''s'", "it's", "'it''s'"),
        (SCRIPT, r'run("a:\n  ignore: head\n")', "head", "head"),
        (SCRIPT, r'run("ignore: [\"re:a\\\\.b\"]")', r"re:a\.b", r"\"re:a\\\\.b\""),
        (SCRIPT, """run(f"ignore: [{a}, 're:a{{2}}']")""", "re:a{2}", "'re:a{{2}}'"),
        (SCRIPT, 'run(ignore=[head, "re:x"])', "head", 'run(ignore=[head, "re:x"])'),
    ],
)
def test_the_pattern_is_underlined_however_it_is_escaped(path, text, pattern, expected):
    assert underlined(path, text, pattern=pattern) == [(1, expected)]


@pytest.mark.parametrize("path", HOLDERS)
@pytest.mark.parametrize(
    ("now", "shift"),
    [
        (f"# A.\n# B.\n{RECIPE}", 2),
        (RECIPE.replace("[lm_head", "[a, b, lm_head"), 0),
        (RECIPE.replace("Modifier:", "Modifier:\n    half: [typed"), 1),
        (RECIPE.replace("\n", "\r\n"), 0),
    ],
)
def test_it_follows_edits(path, now, shift):
    ran = HOLDERS[path].format(RECIPE)
    ((line, _),) = underlined(path, ran)
    assert underlined(path, ran, HOLDERS[path].format(now)) == [(line + shift, "head")]


@pytest.mark.parametrize("path", HOLDERS)
@pytest.mark.parametrize(
    ("comment", "count"), [("ignore", 0), ("ignore[unused-override]", 0), ("ignore[low-sqnr]", 1)]
)
def test_a_comment_in_the_yaml_silences_it(path, comment, count):
    ran, now = (HOLDERS[path].format(x) for x in (RECIPE, f"{RECIPE[:-1]}  # qdqlint: {comment}\n"))
    assert len(underlined(path, now)) == len(underlined(path, ran, now)) == count


def test_a_quoted_value_is_no_comment():
    assert underlined(YAML, "ignore: [head, ' # qdqlint: ignore']")


@pytest.mark.parametrize(
    ("now", "is_same"),
    [
        (f"# Why.\n{RECIPE}", True),
        (RECIPE.replace("[lm_head, head]", "\n    - 'lm_head'\n    - head"), True),
        (RECIPE.replace("lm_head", "tail"), False),
        (RECIPE.replace("]", ""), False),
    ],
)
def test_only_a_change_of_the_data_makes_results_stale(now, is_same):
    assert anchors(source_of(YAML, RECIPE), source_of(YAML, now)).same_meaning == is_same


def test_two_dead_rules_on_one_line_are_two_diagnostics():
    overrides = tuple(Override("regex", each, Location(YAML, 3)) for each in ("lm_head", "head"))
    report = Report(SCRIPT, (Conversion("toy", None, overrides=overrides),), sources={YAML: RECIPE})
    view = DiagnosisView(Diagnosis(report, Settings()), {YAML: source_of(YAML, RECIPE)}.get)
    assert sorted(each.span.start.column for each in view.diagnostics) == [13, 22]
