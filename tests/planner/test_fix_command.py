"""`qdqlint fix` on real scripts, each judged by what the edited script prints."""

import json
import re
from pathlib import Path

import pytest

from qdqlint.cli.main import main
from tests.project import report_of

LOW_BITS = """\
import copy

import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 128))
with torch.no_grad():
    model[4].weight[:, ::32] *= 8
quantized = copy.deepcopy(model)
quantize_(quantized, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(64)))

batches = torch.randn(4, 8, 128)
with torch.no_grad():
    pairs = [(model(batch), quantized(batch)) for batch in batches]
    for want, got in pairs:
        print("energies", want.square().sum().item(), (want - got).square().sum().item())
    want, got = map(torch.cat, zip(*pairs))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


BLOCK_BY_BLOCK = """\
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
DTYPE = torch.int4
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(11)))
with torch.no_grad():
    for block in model:
        for linear in block:
            nn.init.orthogonal_(linear.weight)
    model[1][0].weight[:, ::8] *= 30
    batches = torch.randn(4, 8, 64)
    want = torch.cat([model(batch) for batch in batches])
    for block in model:
        quantize_(block, IntxWeightOnlyConfig(weight_dtype=DTYPE, granularity=PerGroup(32))%s)
    got = torch.cat([model(batch) for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


@pytest.mark.parametrize("chooser", ["", ", lambda x, name: isinstance(x, nn.Linear)"], ids=["all", "filter"])
@pytest.mark.system
def test_a_call_in_a_loop_over_blocks_gets_a_plan_that_it_can_say(project, fix, chooser):
    project.write("quantize.py", BLOCK_BY_BLOCK % chooser)
    project.analyze(measures=["propagated"])
    before_db = project.printed_sqnr()

    status, result = fix("--max-size", "6.5bits")

    assert (status, result["written"]) == (0, True)
    assert "failed" not in json.dumps(result)
    assert "With the edit, quantize.py no longer uses `DTYPE`." in result["summary"]
    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() > before_db + 6


@pytest.mark.system
@pytest.mark.parametrize(("blocks", "is_repaired"), [("model", True), ("reversed(model)", False)])
def test_a_model_that_is_quantized_block_by_block_is_repaired(project, fix, blocks, is_repaired):
    text = (BLOCK_BY_BLOCK % "").replace("in model:\n        quantize_", f"in {blocks}:\n        quantize_")
    # Noise is no data to fit to.
    project.write("quantize.py", text.replace("torch.randn(4, 8, 64)", "torch.randn(4, 64, 64).cumsum(2)"))
    project.analyze(measures=["propagated"])
    before_db = project.printed_sqnr()

    _, result = fix("--max-size", "+0%", "--weight-formats", "int4-g32")

    refusal = "Repairs cannot be written for you: the whole model has no name on line 16."
    assert (refusal in result["summary"], result["written"]) == (not is_repaired, is_repaired)
    project.analyze(measures=["propagated"])
    assert (project.printed_sqnr() > before_db + 3) == is_repaired


OUTLIER_INPUT = """\
import copy

import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 128))
model[0].weight.data[:, -1] /= %d
batches = torch.randn(4, 64, 128).cumsum(2) * torch.tensor([1] * 127 + [100])
quantized = copy.deepcopy(model)
config = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(64))
quantize_(quantized, config)
with torch.no_grad():
    want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


def test_a_repair_that_finds_nothing_to_do_is_not_written(project, fix):
    """The outlier calls for smoothing, but no scale can move into the model's input, or through a GELU."""
    project.write("quantize.py", OUTLIER_INPUT % 100)

    fix("--max-size", "+0%", "--weight-formats", "int4-g64")

    assert project.run(measures=["propagated"]).repairs.applied == ("weight-ranges", "rounding", "biases")
    assert "No scale can move" not in project.output


def test_a_swap_that_is_too_large_to_restore_an_output_leaves_the_turn_to_repairs(project, fix):
    project.write("quantize.py", OUTLIER_INPUT % 1)
    assert project.run().output.wiped
    before_db = project.printed_sqnr()

    fix("--max-size", "+0%", "--weight-formats", "int4-g64")

    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() > before_db + 15


@pytest.mark.system
def test_without_a_global_config_the_edit_changes_the_broad_rule(project, fix):
    project.copy("dead_row")
    project.replace("config.py", "set_global(", "set_module_type(torch.nn.Linear, ")
    project.replace("config.py", "from executorch", "import torch\nfrom executorch")

    assert fix("--no-repairs")[0] == 0
    text = (project.root / "config.py").read_text()
    assert re.findall(r"\.set_\w+", text) == [".set_module_type"]
    assert "torch.nn.Linear, get_symmetric_quantization_config(is_per_channel=True" in text


def with_call(call):
    return re.sub(r"quantize_\(quantized, (.*)\)\n", rf"{call}\n", LOW_BITS)


@pytest.mark.system
@pytest.mark.parametrize(
    "call",
    [
        r"options = dict(config=\1)\nquantize_(quantized, **options)",
        r"from functools import partial\nshrink = partial(quantize_, config=\1)\nshrink(quantized)",
    ],
)
def test_a_call_that_hides_its_config_gets_a_new_default_where_that_is_made(project, fix, call):
    project.write("quantize.py", with_call(call))

    status, result = fix("--max-size", "6.5bits", "--no-repairs")

    project.analyze(measures=["propagated"])
    (run,), printed = result["runs"], float(re.findall(r"output SQNR (\S+) dB", project.output)[-1])
    assert status == 0
    assert "weight_dtype=torch.int6" in (project.root / "quantize.py").read_text()
    assert run["before"]["sqnr_db"] + 10 < printed == pytest.approx(run["after"]["sqnr_db"], abs=0.05)


@pytest.mark.system
def test_it_is_no_success_if_no_plan_can_be_written(project, fix):
    make = "make = lambda size: IntxWeightOnlyConfig(torch.int4, PerGroup(size))"
    project.write("quantize.py", with_call(f"{make}\nquantize_(*(quantized, make(64)))"))

    status, result = fix("--max-size", "9bits", "--no-repairs")

    assert (status, result["written"]) == (2, False)
    assert any("the arguments of quantize_ are unpacked" in line for line in result["summary"])


def test_with_no_goal_the_edit_is_one_word(project, fix):
    project.copy("dead_row")

    status, result = fix()

    assert (status, result["written"]) == (0, True)
    assert (
        "get_symmetric_quantization_config(is_per_channel=True)" in (project.root / "config.py").read_text()
    )
    (run,) = result["runs"]
    assert run["after"]["float_layers"] == []
    project.analyze()
    assert project.printed_sqnr() == pytest.approx(run["after"]["sqnr_db"], abs=0.1)
    assert project.printed_sqnr() > run["before"]["sqnr_db"] + 10


@pytest.mark.system
def test_an_absurd_target_changes_nothing_unless_float_is_allowed(project, fix):
    project.copy("dead_row")
    config = (project.root / "config.py").read_text()

    status, result = fix("--target-sqnr", "100")

    assert (status, result["reached"], result["written"]) == (1, False, False)
    assert 30 < result["runs"][0]["after"]["sqnr_db"] < 100
    assert (project.root / "config.py").read_text() == config

    status, result = fix("--target-sqnr", "100", "--allow-float")

    assert (status, result["runs"][0]["after"]["float_layers"]) == (0, ["0", "1", "3"])


def test_a_size_is_spent_where_it_helps_and_judged_on_held_back_batches(project, fix):
    project.write("quantize.py", LOW_BITS)

    status, result = fix("--max-size", "5.5bits")

    (run,) = result["runs"]
    assert status == 0
    assert run["after"]["packed_bytes"] <= 5.5 / 8 * (2 * 128 * 512 + 512 * 512)
    assert run["after"]["saved_bytes"] > run["after"]["packed_bytes"]
    sizes = [point["packed_bytes"] for point in run["curve"]]
    assert sizes == sorted(sizes)
    assert sizes[0] < run["before"]["packed_bytes"] < run["after"]["packed_bytes"] < sizes[-1]
    project.analyze()
    mixed_db = project.printed_sqnr()
    energies = [tuple(map(float, each)) for each in re.findall(r"energies (\S+) (\S+)", project.output)]
    halves = [(a[0] + b[0]) / (a[1] + b[1]) for index, a in enumerate(energies) for b in energies[:index]]
    verdict = run["after"]["held_back"]
    assert verdict["inputs"] == 16
    assert any(10 ** (verdict["sqnr_db"]["value"] / 10) == pytest.approx(each, rel=1e-3) for each in halves)
    assert verdict["sqnr_db"]["low"] < mixed_db < verdict["sqnr_db"]["high"]

    project.write("quantize.py", LOW_BITS.replace("torch.int4", "torch.int5"))
    project.analyze()
    assert mixed_db > project.printed_sqnr() + 1


@pytest.mark.system
def test_a_size_below_every_plan_is_out_of_reach(project, fix):
    project.write("quantize.py", LOW_BITS)

    status, result = fix("--max-size", "-50%")

    assert (status, result["written"]) == (1, False)
    assert any("the smallest plan has" in line for line in result["summary"])


@pytest.mark.system
def test_no_layer_goes_to_float_without_a_word(project, fix):
    project.write("quantize.py", Path(__file__).with_name("fused_convs.py").read_text())
    now_db = project.run().output.sqnr_db

    _, result = fix("--target-sqnr", str(now_db + 4))

    (run,) = result["runs"]
    asked = [name for name, keys in run["exceptions"].items() if keys == ["float"]]
    assert run["reached"]
    assert run["after"]["float_layers"] == asked
    assert all(name in next(x for x in result["summary"] if x.startswith("Left in float")) for name in asked)


@pytest.mark.no_torch
@pytest.mark.parametrize("flags", [("--max-size", "5%"), ("--target-kl", "0"), ("--target-kl", "nan")])
def test_a_bad_goal_is_refused_before_anything_runs(project, monkeypatch, capsys, flags):
    project.write("quantize.py", "open('ran', 'w')")
    monkeypatch.chdir(project.root)

    assert main(["fix", "quantize.py", *flags]) == 2
    assert "Running" not in capsys.readouterr().err


@pytest.mark.system
def test_no_trial_is_spent_on_an_embedding_whose_quantizer_has_no_config(project, fix):
    project.copy("dead_row")
    project.replace("quantize.py", "nn.Linear(32, 64),", "nn.Embedding(32, 64),")
    project.replace("quantize.py", "torch.randn(16, 32)", "torch.randint(32, (16,))")
    project.replace("quantize.py", "build())", "ComposableQuantizer([EmbeddingQuantizer(), build()]))")
    home = "from torchao.quantization.pt2e.quantizer"
    imports = f"{home} import ComposableQuantizer\n{home}.embedding_quantizer import EmbeddingQuantizer\n"
    project.replace("quantize.py", "from torch import nn\n", f"from torch import nn\n{imports}")

    status, result = fix("--no-repairs")

    embedding = report_of(project.analyze()).conversions[0].layers[0]
    assert (status, result["written"]) == (0, True)
    assert "failed" not in " ".join(result["summary"])
    assert (embedding.quantized, embedding.candidates) == (True, ())


RECURRENT = """\
import copy

import torch
from torch import nn
from torch.ao.quantization import QConfigMapping, default_dynamic_qconfig
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


torch.manual_seed(0)
model, batches = Net().eval(), torch.randn(4, 6, 8, 64)
model.rnn.weight_ih_l0.data[7] *= 60
mapping = QConfigMapping().set_global(default_dynamic_qconfig)
quantized = convert_fx(prepare_fx(copy.deepcopy(model), mapping, (batches[0],)))
with torch.no_grad():
    want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


@pytest.mark.system
def test_an_rnn_under_fx_counts_in_the_size_and_gets_its_fix(project, fix):
    project.write("quantize.py", RECURRENT)

    status, result = fix("--no-repairs")

    project.analyze(measures=["propagated"])
    (run,), weights = result["runs"], 2 * 256 * 64 + 64 * 64
    assert status == 0
    assert run["before"]["packed_bytes"] == pytest.approx(weights, abs=16)
    assert run["before"]["sqnr_db"] + 10 < project.printed_sqnr()
    assert run["after"]["sqnr_db"] == pytest.approx(project.printed_sqnr(), abs=0.05)


UNDER_X86 = """\
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

torch.manual_seed(0)
%squantizer = x86.X86InductorQuantizer()
quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, (batches[0],)).module(), quantizer)
for batch in batches:
    prepared(batch)
quantized = convert_pt2e(prepared)
want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""
ONLY_FOR_ITS_READER = (
    UNDER_X86
    % """\
model = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
model[0].bias.data[3], model[2].weight.data[:, 3] = 100, 0
batches = torch.randn(4, 16, 256)
"""
)


@pytest.mark.system
def test_a_tensor_that_only_its_reader_quantizes_is_fixed_at_that_reader(project, fix):
    project.write("quantize.py", ONLY_FOR_ITS_READER)
    status, result = fix("--target-sqnr", "30", "--no-repairs")
    project.analyze()
    assert (status, result["runs"][0]["after"]["float_layers"]) == (0, ["2"])
    assert project.printed_sqnr() > 30


@pytest.mark.system
def test_a_target_out_of_reach_reports_a_larger_model_if_only_that_is_better(project, fix):
    script = ONLY_FOR_ITS_READER.replace("nn.Linear(64, 4)", "nn.Linear(64, 48)")
    project.write("quantize.py", script)
    status, result = fix("--target-sqnr", "100", "--no-repairs")
    assert (status, result["runs"][0]["after"]["float_layers"]) == (1, ["2"])


@pytest.mark.system
def test_a_poor_model_that_nothing_helps_is_not_left_without_a_word(project, fix):
    project.write("quantize.py", ONLY_FOR_ITS_READER.replace("= 100, 0", "= 1000, 0"))
    status, result = fix("--max-size", "+0%", "--no-repairs")
    assert (status, result["written"]) == (0, False)
    assert "is still poor. `qdqlint check` says why" in result["summary"][-1]


@pytest.mark.system
def test_a_better_model_that_stays_poor_comes_with_the_target_that_mends_it(project, fix):
    project.write("quantize.py", LOW_BITS.replace("torch.int4", "torch.int2"))
    status, result = fix("--no-repairs")
    project.analyze(measures=["propagated"])
    assert (status, result["written"]) == (0, True)
    assert project.printed_sqnr() < 20

    (target,) = re.findall(r"is still poor.*`qdqlint fix (.*)`", result["summary"][-1])
    status, result = fix(*target.split(), "--no-repairs")
    project.analyze(measures=["propagated"])
    assert status == 0
    assert "poor" not in " ".join(result["summary"])
    assert project.printed_sqnr() > 20


ONE_LARGE_FEATURE = (
    UNDER_X86
    % """\
model = nn.Sequential(nn.Tanhshrink(), nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128)).eval()
batches = torch.randn(4, 32, 32) * 3
batches[..., 0] *= 100
model[1].weight.data[:, 0] = 0
"""
)


@pytest.mark.system
def test_a_layer_goes_to_float_where_a_dynamic_one_would_round_its_input_as_badly(project, fix):
    project.write("quantize.py", ONE_LARGE_FEATURE)
    project.analyze(measures=["propagated"])
    before_db = project.printed_sqnr()

    _, result = fix("--no-repairs")

    assert result["runs"][0]["after"]["float_layers"] == ["1"]
    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() > before_db + 20


RAW_FEATURES = """\
import copy

import torch
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)
model = nn.Sequential(tq.QuantStub(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), tq.DeQuantStub())
units = torch.logspace(0, 4, 16)
batches = torch.randn(4, 32, 16) * units
model[1].weight.data /= units
quantized = copy.deepcopy(model.eval())
quantized.qconfig = tq.get_default_qconfig(torch.backends.quantized.engine)
tq.prepare(quantized, inplace=True)
for batch in batches:
    quantized(batch)
tq.convert(quantized, inplace=True)
want, got = (torch.cat([each(batch) for batch in batches]) for each in (model, quantized))
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
"""


@pytest.mark.system
def test_a_first_layer_that_goes_to_float_gets_its_input_unrounded(project, fix):
    project.write("quantize.py", RAW_FEATURES)

    status, result = fix("--target-sqnr", "25", "--no-repairs")

    assert status == 0
    (size,) = (line for line in result["summary"] if line.startswith("Size"))
    float_first_layer = (16 * 64 * 32 + 64 * 64 * 8) / (16 * 64 + 64 * 64)
    assert float(re.search(r"([\d.]+) bits", size)[1]) == pytest.approx(float_first_layer, abs=0.9)
    assert not any("as before" in line for line in result["summary"])
    project.analyze(measures=["propagated"])
    assert project.printed_sqnr() > 25


def test_layers_that_share_a_float_weight_are_listed_after_the_edit_too(project, fix):
    tie = "model.extend([nn.Linear(128, 128), nn.Linear(128, 128)])\nmodel[6].weight = model[5].weight\n"
    project.write("quantize.py", LOW_BITS)
    project.replace("quantize.py", "quantized = ", f"{tie}quantized = ")
    project.replace("quantize.py", "PerGroup(64))", 'PerGroup(64)), lambda _, name: name in ("0", "2", "4")')

    _, result = fix("--no-repairs", "--max-size", "+20%")

    (run,) = result["runs"]
    assert result["written"]
    assert run["before"]["float_layers"] == run["after"]["float_layers"] == ["5", "6"]
