"""What the page is given to show. None of this needs a browser."""

import math
import subprocess
from dataclasses import replace
from itertools import pairwise, product

import pytest

from qdqlint.page.blocks import block_maps
from qdqlint.page.content import content_of
from qdqlint.page.diffs import diff_of
from qdqlint.page.plans import patch_command
from qdqlint.report import Candidate, Error, Layer, Output, Report
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.report.history import Change, History, Step
from qdqlint.report.serialization import from_plain, to_plain
from qdqlint.session.earlier import earlier_results
from qdqlint.session.record import Record
from qdqlint.settings import Settings
from qdqlint.source.edits import edit_between
from tests.page.reports import INT8, LAYERS, OUTPUT, SCRIPT, TEXT, layer, run, subject, transformer, view_of

HEALTHY = run([layer("stem", 45.0, 1.0)])
CHANGED = History(True, (Step("fuse", "fuse_modules"),), Change(0, 2.4))


@pytest.mark.parametrize(
    ("conversion", "tone", "words"),
    [
        (run(LAYERS), "warning", "hurts blocks.10.expand The output is at 16.1 dB, under"),
        (run(LAYERS, history=CHANGED), "error", "fuse_modules changed what the model computes"),
        (run([*transformer(), layer("head", 15.0, 0.06)]), "warning", "as a whole"),
        (run(transformer()), "warning", "5 layers to make up half of the output error; model.layers.11.mlp"),
        (replace(HEALTHY, output=Output(Error(40.0))), "good", "No problem found"),
        (
            replace(HEALTHY, output=Output(Error(40.0), kl_divergence=0.3, loss="kl")),
            "warning",
            "stem The KL divergence",
        ),
        (replace(HEALTHY, output=Output()), "warning", "Output not measured"),
        (replace(HEALTHY, output=Output(Error(-140.0))), "error", "NaN or inf"),
        (replace(run([Layer("a", "linear", False)]), output=Output(Error(140.0))), "warning", "nothing was"),
    ],
)
def test_the_verdict(conversion, tone, words):
    verdict = content_of(subject(conversion))["runs"][0]["verdict"]
    assert verdict["tone"] == tone
    assert words in f"{verdict['heading']} {verdict['detail']}"


def test_a_candidate_counts_the_layers_that_share_its_observer():
    def sharing(name, other, output_db):
        candidate = Candidate(
            "min-max", "min-max", 30.0, output_db, activation=INT8, changes_activations=True
        )
        evidence = (replace(OUTPUT, shared_with=(other,)),)
        return layer(name, 15.0, 0.5, evidence=evidence, candidates=(candidate,))

    # Alone, one would halve the error and the other would add a half.
    layers = [sharing("a", "b", 16.1 + 10 * math.log10(2)), sharing("b", "a", 16.1 - 10 * math.log10(1.5))]
    (candidate,) = content_of(subject(run(layers)))["runs"][0]["layers"][0]["candidates"]
    assert (candidate["alsoChanges"], candidate["output"]) == ("b", pytest.approx(16.1))


def names_of(pattern, *choices):
    return [pattern.format(*parts) for parts in product(*choices)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (names_of("h.{}.{}", "012", ["attn.q", "mlp.0", "mlp.2"]), [("h.", "0 1 2", "attn.q mlp.0 mlp.2")]),
        (
            names_of("{}.{}.fc{}", ["enc", "dec"], "01", "12"),
            [(x, "0 1", "fc1 fc2") for x in ("enc.", "dec.")],
        ),
        (names_of("stage{}.{}.{}", "12", "01", "qk"), [("stage", "1.0 1.1 2.0 2.1", "q k")]),
        (names_of("b.{}.{}", "01", ["0.q", "0.k", "1.up", "1.down"]), [("b.", "0 1", "0.q 0.k 1.up 1.down")]),
        (
            names_of("l.{}.{}", "01", [*"qkvo", *names_of("experts.{}.w{}", range(16), "12")]),
            [("l.", "0 1", "q k v o experts.*.w1 experts.*.w2")],
        ),
        (["0", "2", "features.0", "features.2", "a.0.conv", "a.1.linear"], []),
    ],
)
def test_blocks_are_found_from_names_alone(names, expected):
    layers = [layer(name, 30.0, 0.1) for name in names]
    norms = [Layer(f"h.{block}.norm", "layer_norm", False, weight_bytes=8) for block in range(3)]
    maps = block_maps([*layers, *norms])
    assert [(x.stack, " ".join(x.blocks), " ".join(x.projections)) for x in maps] == expected
    placed = [index for each in maps for row in each.cells for cell in row for index in cell]
    assert sorted(placed) == (list(range(len(names))) if expected else [])


def after_runs(*runs):
    """The page's comparison after these runs, each a text, an output SQNR and a float output."""
    reports = [
        Report(
            SCRIPT,
            (replace(run(LAYERS, fingerprint=Fingerprint((value,), 1.0)), output=Output(Error(sqnr_db))),),
            sources={SCRIPT: TEXT + text},
        )
        for text, sqnr_db, value in runs
    ]
    earlier = None
    for last, report in pairwise(reports):
        earlier = earlier_results(report, last, 0.0, earlier, Settings())
    shown = subject()
    record = from_plain(Record, to_plain(replace(shown.record, report=reports[-1], earlier=earlier)))
    return content_of(replace(shown, view=view_of(record.report), record=record))["runs"][0]["change"]


def test_before_is_the_run_before_the_last_edit_that_changed_the_results():
    broken, fixed = ("", 16.0, 1.0), ("fix()\n", 30.0, 1.0)
    assert after_runs(broken, ("# Only a comment.\n", 17.0, 1.0)) is None
    change = after_runs(broken, fixed, fixed, ("fix()\nprint()\n", 30.0, 1.0))
    assert list(change["pairs"][0].values()) == ["Output SQNR", "16.0 dB", "30.0 dB", "+14.0 dB", True]
    assert [text for sign, _, text in change["diffs"][0]["lines"] if sign == "+"] == ["fix()", "print()"]
    assert after_runs(broken, fixed, broken)["pairs"][0]["is_better"] is False


def test_figures_of_another_float_model_are_not_compared():
    change = after_runs(("", 16.0, 1.0), ("other_data()\n", 30.0, 2.0))
    assert list(change["pairs"][0].values()) == ["Output SQNR", "16.0 dB", "30.0 dB", None, None]
    assert (bool(change["caveat"]), change["point"], change["local"]) == (True, None, None)


def test_a_record_without_earlier_results_opens():
    stored = to_plain(record := subject(run(LAYERS)).record)
    del stored["earlier"]
    assert from_plain(Record, stored) == record


def test_imports_are_listed_after_the_change_itself():
    before = "import a\n\n\n\n\nconvert(a)\n"
    diff = diff_of("/p/q.py", before, "import a\nimport b\n\n\n\n\nconvert(b)\n", "/p/q.py")
    assert diff["lines"] == [(" ", 5, ""), ("-", 6, "convert(a)"), ("+", None, "convert(b)")]
    assert ("+", None, "import b") in diff["imports"]
    assert ("+", None, "import b") in diff_of("/p/q.py", before, f"import b\n{before}", "/p/q.py")["lines"]


def test_the_patch_command_leaves_odd_text_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, before = tmp_path / "it's a $script.py", "PATCH\nx = '`id` $(id) \\\\ é'"
    file.write_text(before, encoding="utf-8")
    command = patch_command([edit_between(str(file), before, after := f"{before}\nPATCH\n")])
    subprocess.run(["sh"], input=command.encode(), check=True)
    assert file.read_text(encoding="utf-8") == after

    file.write_bytes(b"x = 1\r\n")  # A terminal would not keep these line ends.
    assert patch_command([edit_between(str(file), "x = 1\r\n", "x = 2\r\n")]) is None
