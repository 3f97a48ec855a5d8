"""`qdqlint fix` where one line quantizes several models. The script prints the SQNR of each."""

import re
from dataclasses import replace

import pytest

from qdqlint.fixes.effects import side_effect
from tests.planner.models import layer, qparams, report
from tests.worker.scripts import told

SWEEP = """\
import copy

import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
batches = torch.randn(4, 8, 128)
large = IntxWeightOnlyConfig(torch.int8, PerGroup(64))
small = IntxWeightOnlyConfig(torch.int4, PerGroup(64))
for outlier, config in ((1, large), (4, small)):
    model = nn.Sequential(nn.Linear(128, 128))
    model[0].weight.data[:, ::32] *= outlier
    quantized = copy.deepcopy(model)
    quantize_(quantized, config)
    with torch.no_grad():
        want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
    print("oracle", (20 * torch.log10(want.norm() / (want - got).norm())).item())
"""


def fixed(project, fix, script, changed_later=()):
    """The SQNR of each model before and after, as `fix` tells them, held against the edited script."""
    project.write("quantize.py", script)
    status, result = fix("--target-sqnr", "21", "--no-repairs")
    project.analyze(measures=["propagated"])
    before, after = ([run[when]["sqnr_db"] for run in result["runs"]] for when in ("before", "after"))
    assert status == 0
    assert [run["changed_later"] for run in result["runs"]] == [[*changed_later], []]
    assert after == pytest.approx(told(project.output), abs=0.05)
    assert before[0] > 21 > before[1]
    assert after[1] > 21
    return before, after


@pytest.mark.system
def test_each_config_of_a_loop_is_changed_where_it_is_made(project, fix):
    before, after = fixed(project, fix, SWEEP)
    assert after[0] == pytest.approx(before[0])


@pytest.mark.system
def test_a_config_by_name_is_changed_where_it_is_made(project, fix):
    by_name = SWEEP.replace("import Intx", "import FqnToConfig, Intx").replace(", config)", ", config, None)")
    by_name = re.sub(r"= (Intx.*)", r'= FqnToConfig({"0": \1})', by_name)
    before, after = fixed(project, fix, by_name)
    assert after[0] == pytest.approx(before[0])


@pytest.mark.system
def test_a_config_is_changed_in_another_file_than_that_of_the_call(project, fix):
    helper = "def shrink(model, config):\n    quantize_(model, config)\n"
    project.write("helper.py", f"from torchao.quantization import quantize_\n{helper}")
    script = SWEEP.replace(", quantize_", "\nfrom helper import shrink").replace("quantize_(", "shrink(")
    before, after = fixed(project, fix, script)
    assert after[0] == pytest.approx(before[0])


@pytest.mark.system
def test_a_filter_leaves_room_for_a_new_default(project, fix):
    before, after = fixed(project, fix, SWEEP.replace(", config)", ', config, lambda _, name: name == "0")'))
    assert after[0] == pytest.approx(before[0])


@pytest.mark.system
def test_a_model_that_shares_the_config_gets_its_figures_with_the_edit(project, fix):
    before, after = fixed(project, fix, SWEEP.replace("(1, large)", "(1, small)"), changed_later=["0"])
    assert after[0] > before[0] + 1


@pytest.mark.system
def test_no_edit_is_written_that_makes_another_model_worse(project, fix):
    computed = "quantize_(quantized, IntxWeightOnlyConfig(config.weight_dtype, PerGroup(64)))"
    project.write("quantize.py", script := SWEEP.replace("quantize_(quantized, config)", computed))

    status, result = fix("--target-sqnr", "21", "--max-size", "8.6bits", "--no-repairs")

    assert any("Sequential at quantize.py:15, which gets worse" in line for line in result["summary"])
    assert (status, (project.root / "quantize.py").read_text()) == (1, script)


@pytest.mark.system
def test_a_model_that_never_runs_keeps_no_other_from_its_fix(project, fix):
    project.write("quantize.py", SWEEP + "quantize_(nn.Sequential(nn.Linear(64, 64)), large)\n")

    status, result = fix("--no-repairs")

    assert (status, result["written"], len(result["runs"])) == (0, True, 2)
    assert any(line.startswith("Sequential at quantize.py:19 has no output") for line in result["summary"])


@pytest.mark.parametrize(
    ("bits", "sqnr_db", "limit", "harm"),
    [
        (6, 30, 100, None),
        (6, 20, 100, "gets worse"),
        (4, 20, 100, "gets worse"),
        (4, 20, 50, None),
        (8, 40, 70, "outgrows its size limit"),
        (8, 40, 80, None),
    ],
    ids=["the same", "worse in the same format", "worse", "it has to shrink", "too large", "better"],
)
def test_what_harms_another_model(bits, sqnr_db, limit, harm):
    def model(bits, sqnr_db):
        (conversion,) = report([layer("fc", 80, 10 ** (-sqnr_db / 10))]).conversions
        own = replace(conversion.layers[0], weight_qparams=qparams(bits), weight_bytes=10 * bits)
        return replace(conversion, layers=(own,))

    assert side_effect(model(6, 30), model(bits, sqnr_db), limit) == harm
