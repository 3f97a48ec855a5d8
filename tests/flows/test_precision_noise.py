"""What half precision leaves of a model's output, against 10-bit weights, which are finer than any format."""

import re

import pytest

from qdqlint.fixes.model_fixes import model_fixes
from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.workers import RunCallbacks
from tests.project import report_of

SCRIPT = """
import copy, torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
blocks = [[nn.Linear(64, 64), nn.LayerNorm(64)] for _ in range(8)]
for linear, _ in blocks:
    linear.bias.data += 8  # The norm cancels it, and leaves its rounding.
reference = nn.Sequential(*sum(blocks, [])).to(torch.%s)
quantize_(model := copy.deepcopy(reference), IntxWeightOnlyConfig(torch.int4, PerGroup(32)))

finest = copy.deepcopy(reference)
for linear in finest[::2]:
    linear.weight.data = ((linear.weight.float() * 2**12).round() / 2**12).to(linear.weight)
batches = torch.randn(4, 64, 64).to(reference[0].weight)
want = torch.cat([reference(x) for x in batches]).float()
for name, other in ("finest", finest), ("output", model):
    got = torch.cat([other(x) for x in batches]).float()
    print(f"{name} SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


def test_it_bounds_the_estimates_and_explains_the_result(project):
    project.write("quantize.py", SCRIPT % "bfloat16")
    report = report_of(session := project.analyze())
    (run,) = report.conversions
    finest_db = float(re.search(r"finest SQNR (\S+)", project.output)[1])

    assert run.precision_noise.sqnr_db == pytest.approx(finest_db, abs=3)
    assert any("In bfloat16" in each for each in run.notes)
    offered = model_fixes(report, 0, threshold_db=40).same_size
    assert max(each.sqnr_db(run) for each in offered) == pytest.approx(finest_db, abs=3)

    outcome = Fixer(session, goal_of(session.settings, finest_db + 10), RunCallbacks()).search()
    assert not outcome.reached
    assert any("Run the model in float16 or float32" in line for line in outcome.summary), outcome.summary


@pytest.mark.parametrize(("dtype", "is_measured"), [("float16", True), ("float32", False)])
def test_nothing_is_said_where_it_is_far_below_the_error(project, dtype, is_measured):
    project.write("quantize.py", SCRIPT % dtype)
    run = project.run()
    assert (run.precision_noise is not None) == is_measured
    assert not any("least change" in each for each in run.notes)
