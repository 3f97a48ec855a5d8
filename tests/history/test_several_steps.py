"""A model that one call quantizes, and another quantizes further. The script prints the true figure."""

import json

import pytest

from qdqlint.cli.formats import fix_json
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

PRELUDE = """\
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerAxis, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.a, self.b = nn.Embedding(500, 64), nn.Linear(63, 64), nn.Linear(64, 10)
        self.table.weight.data[:, 0] = 300  # It is never read, and takes each row's range.

    def forward(self, ids):
        return self.b(self.a(self.table(ids)[..., 1:]).relu()).mean(1)

torch.manual_seed(0)
model, data = Net().eval(), [torch.randint(500, (8, 12)) for _ in range(4)]
want = torch.cat([model(ids) for ids in data]).detach()
"""
PRINT = """
got = torch.cat([model(ids) for ids in data])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""
PT2E = """\
config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
model = prepare_pt2e(torch.export.export(model, (data[0],)).module(), quantizer)
model(data[0])
model = convert_pt2e(model)
"""
TABLE = {
    "dynamic": "model = tq.quantize_dynamic(model, {nn.Embedding: tq.float_qparams_weight_only_qconfig})\n",
    "static": "model.table.qconfig = tq.float_qparams_weight_only_qconfig\n"
    "tq.convert(tq.prepare(model, inplace=True), inplace=True)\n",
    "part": "spec = {nn.Embedding: tq.float_qparams_weight_only_qconfig}\n"
    "model.table = tq.quantize_dynamic(nn.Sequential(model.table), spec)\n",
    "torchao": "quantize_(model, IntxWeightOnlyConfig(granularity=PerAxis(0)), lambda _, x: x == 'table')\n",
}
LINEARS = {
    "dynamic": "model = tq.quantize_dynamic(model, {nn.Linear})\n",
    "in place": "tq.quantize_dynamic(model, {nn.Linear}, inplace=True)\n",
    "torchao": "quantize_(model, Int8WeightOnlyConfig())\n",
    "fx": "mapping = tq.QConfigMapping().set_object_type(nn.Linear, tq.default_dynamic_qconfig)\n"
    "model = convert_fx(prepare_fx(model, mapping, (data[0],)))\n",
    "pt2e": PT2E,
    "wrapped": "model = nn.Sequential(model)\n" + PT2E,
}
WEIGHTS = 500 * 64 + 63 * 64 + 64 * 10


def analyze(project, *lines):
    project.write("quantize.py", PRELUDE + "".join(lines) + PRINT)
    session = project.analyze()
    assert report_of(session).failure is None, report_of(session).failure
    return session


def warnings_of(session):
    return [(x.code, x.layers) for x in diagnostics_of(session) if x.severity in ("warning", "error")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dynamic", "dynamic"),
        ("dynamic", "torchao"),
        ("dynamic", "fx"),
        ("static", "in place"),
        ("torchao", "dynamic"),
        ("torchao", "pt2e"),
        ("torchao", "wrapped"),
    ],
)
def test_the_figures_are_those_of_both_steps_and_the_first_gets_the_blame(project, first, second):
    session = analyze(project, TABLE[first], LINEARS[second])
    conversions, true_db = report_of(session).conversions, project.printed_sqnr()
    assert true_db < 20
    assert [each.output.sqnr_db for each in conversions] == pytest.approx([true_db] * 2, abs=0.1)
    assert warnings_of(session) == [("low-sqnr", ["table"])]
    (last,) = (x for x in conversions if any(y.quantized_in and y.op == "embedding" for y in x.layers))
    assert WEIGHTS < last.weight_bytes < 1.15 * WEIGHTS
    assert sum(x.impact or 0.0 for x in last.layers if not x.quantized_in) < 0.02


@pytest.mark.parametrize("second", ["dynamic", "torchao"])
def test_the_whole_model_has_the_loss_and_the_size_of_a_part_that_was_converted_before(project, second):
    _, whole = report_of(analyze(project, TABLE["part"], LINEARS[second])).conversions
    assert 20 > project.printed_sqnr() == pytest.approx(whole.output.sqnr_db, abs=0.1)
    assert WEIGHTS < whole.weight_bytes < 1.15 * WEIGHTS


def test_a_model_that_the_script_also_calls_keeps_its_own_figures(project):
    first = TABLE["dynamic"] + PRINT.replace("output SQNR", "first step")
    project.write("quantize.py", PRELUDE.replace("= 300", "= 0") + first + LINEARS["dynamic"] + PRINT)
    one, both = report_of(project.analyze()).conversions
    first_db = float(project.output.split("first step ")[1].split()[0])
    assert first_db > project.printed_sqnr() + 3
    assert (one.output.sqnr_db, both.output.sqnr_db) == pytest.approx(
        (first_db, project.printed_sqnr()), abs=0.1
    )
    assert one.continued_in is None


def test_a_change_between_the_steps_is_not_taken_for_a_loss(project):
    changed = "model.b.weight.data.neg_()\nwant = torch.cat([model(ids) for ids in data]).detach()\n"
    session = analyze(project, TABLE["dynamic"], changed, LINEARS["dynamic"])
    last = report_of(session).conversions[-1]
    assert last.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert any("lack the loss of the earlier step" in note for note in last.notes)


def test_a_target_holds_for_both_steps_together(project):
    session = analyze(project, TABLE["torchao"], LINEARS["dynamic"])
    result = Fixer(session, goal_of(session.settings, 30), RunCallbacks()).search()
    (run,) = json.loads(fix_json.render(result, is_written=False))["runs"]
    assert result.reached
    assert any(each["title"] for each in run["other_steps"])
    assert sum(line.startswith("Measured: ") for line in result.summary) == 1

    (edit,) = result.edits
    project.write("quantize.py", edit.after)
    project.analyze()
    assert 30 <= project.printed_sqnr() == pytest.approx(run["after"]["sqnr_db"], abs=0.1)


def test_a_size_limit_counts_what_the_other_step_has_packed(project):
    session = analyze(project, TABLE["dynamic"], LINEARS["dynamic"])
    for limit, is_met in (("20KB", False), ("48KB", True)):
        goal = goal_of(session.settings, max_size=SizeLimit.parse(limit))
        assert Fixer(session, goal, RunCallbacks()).search().reached == is_met


async def test_the_editor_shows_a_layer_once_and_offers_the_fix_of_its_own_step(project, editor):
    project.write("quantize.py", PRELUDE + TABLE["dynamic"] + LINEARS["dynamic"] + PRINT)
    editor.open("quantize.py")
    await editor.command("qdqlint.analyze", editor.uri("quantize.py"))
    await editor.until(lambda: editor.diagnostics("quantize.py", "low-sqnr"))
    (found,) = editor.diagnostics("quantize.py", "low-sqnr")
    assert (await editor.hover("quantize.py", found.range.start.line)).count("| table ") == 1
    action, *_ = await editor.actions("quantize.py", found.range)
    assert action.title.startswith("Keep table in float in Net at quantize.py:")
