"""Ranges in each format, and a real `fix`."""

import contextlib
import json
import os
import re
import stat
import subprocess
from urllib.parse import unquote

import pytest
from rich.cells import cell_len

from qdqlint.cli import running
from qdqlint.session.session import Session
from tests.files.savings import LATIN_1, SAVINGS, SCRIPT, UNDERLINED, Saving, saved

pytestmark = pytest.mark.no_torch


def lines_of(text):
    return re.split(r"\r\n|\r|\n", text)


@pytest.mark.parametrize("saving", SAVINGS.values(), ids=SAVINGS)
def test_every_format_points_at_the_layer(project, qdqlint, saving):
    path, lines = saved(project, saving), lines_of(saving.text(SCRIPT))
    line = next(number for number, text in enumerate(lines, 1) if UNDERLINED in text)
    column = lines[line - 1].index(UNDERLINED) + 1

    def check(format):
        status, out, _ = qdqlint("check", saving.name, "--format", format)
        assert status == 1
        return out

    first = json.loads(check("json"))["diagnostics"][0]
    assert (first["path"], first["line"], first["column"]) == (str(path), line, column)

    place = json.loads(check("sarif"))["runs"][0]["results"][0]["locations"][0]["physicalLocation"]
    assert re.fullmatch(r"[\w%/.]+", place["artifactLocation"]["uri"], re.ASCII)
    assert unquote(place["artifactLocation"]["uri"]) == saving.name
    assert list(place["region"].values()) == [line, column, line, column + len(UNDERLINED)]

    properties = dict(each.split("=") for each in check("github").split("::")[1].split(","))
    assert (unquote(properties["file"]), properties["line"]) == (saving.name, str(line))
    assert properties["col"] == str(column)

    heading, _, shown, carets = check("text").split("\n")[:4]
    assert heading.startswith(f"{saving.name}:{line}:{column}: warning")
    assert carets.index("^") == cell_len(shown.partition(UNDERLINED)[0])
    assert carets.count("^") == len(UNDERLINED)


@pytest.mark.parametrize("name", ["mixed", "bom", "form feeds", "latin-1 and cr", "odd path"])
def test_the_place_that_a_real_run_reports_is_found_in_the_file(project, qdqlint, name):
    saving = SAVINGS[name]
    text = 'größe = "🙂"\nif größe:\n    é = "🙂"; größe.upper(); größe.index("x")\n'
    (path := project.root / saving.name).parent.mkdir(exist_ok=True)
    path.write_bytes(saving.data(text))
    (found,) = json.loads(qdqlint("check", saving.name, "--format", "json")[1])["diagnostics"]
    assert lines_of(saving.text(text))[found["line"] - 1][found["column"] - 1 :] == 'größe.index("x")'


QUANTIZE = """\
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
torch.manual_seed(0)
model = nn.Sequential()
model.add_module("größe \\u20ac'\\"|", nn.Linear(16, 16))
model.add_module("head", nn.Linear(16, 4))
model[0].weight.data[0] *= 300
model[1].weight.data[:, 0] = 0
def main():
    # Größe zählt.
    quantized = quantize_dynamic(model.eval(), {nn.Linear})
    x = torch.randn(32, 16)
    print(f"output SQNR {20 * torch.log10(model(x).norm() / (model(x) - quantized(x)).norm()):.2f} dB")
main()
"""


@pytest.fixture
def linked(project, monkeypatch):
    """A script that is saved in every awkward way at once, run by the shared worker."""

    class Shared:
        run = project.workers.run

        def close(self):
            pass

    monkeypatch.setattr(running, "Workers", lambda warm: Shared())
    (path := project.root / "my 100%" / "real.py").parent.mkdir()
    path.write_bytes(Saving("latin-1", ("\r\n",), LATIN_1, "\t", last_newline=False).data(QUANTIZE))
    path.chmod(0o750)
    (project.root / "quantize.py").symlink_to(path)
    return path


@pytest.mark.torch
def test_fix_and_its_patch_only_add_to_an_awkward_file(project, qdqlint, linked):
    before = linked.read_bytes()
    status, patch, errors = qdqlint("fix", "quantize.py", "--target-sqnr", "25", "--diff")
    assert (status, linked.read_bytes()) == (0, before), errors
    subprocess.run(["git", "apply"], input=patch.encode(errors="surrogateescape"), check=True)
    patched = linked.read_bytes()

    linked.write_bytes(before)
    linked.chmod(0o750)
    assert qdqlint("fix", "quantize.py", "--target-sqnr", "25")[0] == 0
    after = linked.read_bytes()
    assert after == patched != before
    changed = [line for line in before.split(b"\r\n") if line not in after.split(b"\r\n")]
    assert all(b"torch.ao.quantization import" in line or b"quantize_dynamic(" in line for line in changed)
    assert after.count(b"\n") == after.count(b"\r\n")
    assert (project.root / "quantize.py").is_symlink()
    assert stat.S_IMODE(linked.stat().st_mode) == 0o750
    project.analyze()
    assert project.printed_sqnr() >= 25


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (b"# A comment.\n", "changed after the edit was worked out"),
        (b"pass\n", "changed during the search"),
    ],
)
def test_a_file_that_is_saved_while_fix_searches_is_left_alone(
    project, qdqlint, monkeypatch, change, complaint
):
    script = project.copy("weight_range").root / "quantize.py"
    theirs, keep_search = script.read_bytes() + change, Session.keep_search

    def save_meanwhile(*arguments):
        script.write_bytes(theirs)
        keep_search(*arguments)

    monkeypatch.setattr(Session, "keep_search", save_meanwhile)
    status, _, errors = qdqlint("fix", "quantize.py", "--target-sqnr", "25")
    assert (status, script.read_bytes()) == (2, theirs)
    assert complaint in errors


@pytest.mark.recorded
def test_an_interrupted_fix_says_what_it_had_found_and_writes_nothing(project, qdqlint, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    script = project.copy("weight_range").root / "quantize.py"
    before = script.read_bytes()
    monkeypatch.setattr(Session, "keep_search", interrupt)
    status, _, errors = qdqlint("fix", "quantize.py", "--target-sqnr", "25")
    assert (status, script.read_bytes()) == (130, before)
    assert "Trial 1: use per-channel weights for " in errors
    assert re.search(r"The best so far:\nUse .+ for .*\nMeasured: output ", errors), errors


@pytest.mark.recorded
def test_the_edit_is_written_though_nobody_reads_the_summary(project, qdqlint):
    script = project.copy("weight_range").root / "quantize.py"
    before = script.read_bytes()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe, contextlib.redirect_stdout(pipe):
        status, _, _ = qdqlint("fix", "quantize.py", "--target-sqnr", "25")
    assert status == 141
    assert script.read_bytes() != before
