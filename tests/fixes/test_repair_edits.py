"""The lines that repairs add to a script, as the text before and after."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.titles import config_title
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Conversion, Location, Override, Report
from qdqlint.report.repairs import Repairs
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.disk import on_disk
from qdqlint.source.ranges import callee
from qdqlint.source.saving import NotSavedError, patch, save
from tests.fixes.dialects import CONFIGS, report_for

ROUND, BIAS = SetConfig(0, repairs=("rounding",)), SetConfig(0, repairs=("equalize", "biases"))
IMPORT = "from qdq_repairs import record_inputs, repair_prepared, round_weights\n"
PLAIN = "prepared = prepare_pt2e(model, q)\nprepared(x)\nquantized = convert_pt2e(prepared)\n"


def report_of(folder, files, prefix="", **facts):
    """Of a run of the first file, which has loaded the others."""
    sources, at = {str(folder / name): text for name, text in files.items()}, {}
    for path, text in sources.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            place = Location(path, call.lineno, (call.end_lineno, call.end_col_offset))
            at[callee(call).partition("_")[0]] = place
    repairs = Repairs(prepared_at=at.get("prepare"), applied_at=at.get("repair"), **facts)
    if used := at.get("quantize") if "convert" not in at else None:
        overrides = (Override("global", "", used, used=used, prefix=prefix),)
        conversion = Conversion("torchao", used, overrides=overrides, repairs=repairs)
    else:
        conversion = Conversion("pt2e", at["convert"], repairs=repairs)
    return Report(next(iter(sources)), (conversion,), sources=sources)


def edits_of(report, fix=ROUND, **settings):
    return edits_for(fix, report, EditBuilder(on_disk, lambda location: location), **settings)


def fixed(folder, text, fix=ROUND, inputs=None, **facts):
    save(edits_of(report_of(folder, {"script.py": text}, **facts), fix, inputs=inputs))
    return (folder / "script.py").read_text()


PAIRS = {
    "plain": (
        f"import torch\n{PLAIN}",
        {"fitted_batches": 3},
        f"""import torch
{IMPORT}prepared = prepare_pt2e(model, q)
inputs = record_inputs(prepared)
prepared(x)
repair_prepared(prepared, inputs[:3], each_layer=[round_weights])
quantized = convert_pt2e(prepared)
""",
    ),
    "names in use, under with": (
        """def main(*, inputs):
    with no_grad():
        self.model = prepare_fx(model).eval()  # observers
    round_weights = self.model(x)
    return convert_fx(deepcopy(self.model))
""",
        {"fitted_rows": 6},
        """from qdq_repairs import record_inputs, repair_prepared, round_weights as round_weights_2
def main(*, inputs):
    with no_grad():
        self.model = prepare_fx(model).eval()  # observers
        inputs_2 = record_inputs(self.model)
    round_weights = self.model(x)
    repair_prepared(self.model, inputs_2, each_layer=[round_weights_2], rows=6)
    return convert_fx(deepcopy(self.model))
""",
    ),
    "one expression": (
        "save(convert_pt2e(calibrate(prepare_pt2e(model, q), x)))\n",
        {},
        f"""{IMPORT}prepared = prepare_pt2e(model, q)
inputs = record_inputs(prepared)
calibrated = calibrate(prepared, x)
repair_prepared(calibrated, inputs, each_layer=[round_weights])
save(convert_pt2e(calibrated))
""",
    ),
    "two functions": (
        "def observe(m):\n    return prepare_pt2e(m, q)\ndef finish(m):\n    return convert_pt2e(m)\n",
        {},
        """from qdq_repairs import record_inputs, recorded_inputs, repair_prepared, round_weights
def observe(m):
    prepared = prepare_pt2e(m, q)
    record_inputs(prepared)
    return prepared
def finish(m):
    if inputs := recorded_inputs(m):
        repair_prepared(m, inputs, each_layer=[round_weights])
    return convert_pt2e(m)
""",
    ),
    "eager, in place": (
        "tq.prepare(net, inplace=True)\nnet(x)\ntq.convert(net, inplace=True)\n",
        {},
        f"""{IMPORT}tq.prepare(net, inplace=True)
inputs = record_inputs(net)
net(x)
repair_prepared(net, inputs, each_layer=[round_weights])
tq.convert(net, inplace=True)
""",
    ),
    "quantize_ of each block": (
        "for block in lm.model.layers[1:]:\n    quantize_(block, config)\n",
        {"data": "ids.split(2)", "fitted_batches": 6, "prefix": "model.layers.3"},
        """from qdq_repairs import float_weights, repair_quantized, round_weights
floats = float_weights(lm)
for block in lm.model.layers[1:]:
    quantize_(block, config)
repair_quantized(lm, floats, ids.split(2)[:6], each_layer=[round_weights])
""",
    ),
}


@pytest.mark.parametrize(
    ("loop", "prefix"),
    [
        ("for i in range(4):\n    quantize_(lm.layers[i], config)\n", "layers.3"),
        ("for i, block in enumerate(lm.layers):\n    quantize_(block.mlp, config)\n", "layers.3.mlp"),
        ("for name, part in lm.named_children():\n    quantize_(part, config)\n", "head"),
        ("for stack in (lm.encoder, lm.decoder):\n    quantize_(stack, config)\n", "decoder"),
        ("for stack in parts:\n    for block in stack:\n        quantize_(block, config)\n", "decoder.2"),
        ("for kind in KINDS:\n    quantize_(lm, config, chooser(kind))\n", ""),
    ],
)
def test_a_model_that_a_loop_quantizes_part_by_part_is_repaired_once(tmp_path, loop, prefix):
    after = fixed(tmp_path, f"parts = [lm.encoder, lm.decoder]\n{loop}", data="ids", prefix=prefix)
    assert f"\nfloats = float_weights(lm)\n{loop}repair_quantized(lm, floats, ids" in after


def test_each_model_of_a_loop_is_repaired_inside_it(tmp_path):
    loop = "for size in SIZES:\n    lm = load(size)\n    quantize_(lm.body, config)\n"
    assert "\n    repair_quantized(lm, floats" in fixed(tmp_path, loop, data="ids", prefix="body")


@pytest.mark.parametrize("name", PAIRS)
def test_the_lines_are_added_once(tmp_path, name):
    before, facts, after = PAIRS[name]
    assert fixed(tmp_path, before, **facts) == after
    report = report_of(tmp_path, {"script.py": after}, **facts)
    assert edits_of(report) == []
    # The same where the text was fixed since the run.
    (conversion,) = report.conversions
    stale = replace(conversion, repairs=replace(conversion.repairs, applied_at=None))
    assert edits_of(replace(report, runs=(stale,))) == []


def test_the_inputs_setting_gives_the_batches(tmp_path):
    text, inputs = "import os\nbatches = 1\nquantize_(net, config)\n", f"{tmp_path / 'data.py'}:batches"
    lines = fixed(tmp_path, text, inputs=inputs, fitted_batches=2).splitlines()
    assert {"from data import batches as batches_2", "from itertools import islice"} < set(lines)
    assert lines[-1] == "repair_quantized(net, floats, islice(batches_2(), 2), each_layer=[round_weights])"


def test_a_second_fix_replaces_our_steps_and_keeps_the_users(tmp_path):
    first = fixed(tmp_path, PLAIN, fitted_rows=3).replace("[round_weights]", "[round_weights, mine]")
    lines = fixed(tmp_path, first, BIAS).splitlines()
    assert lines[0] == "from qdq_repairs import correct_bias, equalize, record_inputs, repair_prepared"
    assert lines[1:] == [
        *first.splitlines()[1:4],
        "repair_prepared(prepared, inputs, first=[equalize], each_layer=[correct_bias, mine], rows=3)",
        "quantized = convert_pt2e(prepared)",
    ]
    copy = (tmp_path / "qdq_repairs.py").read_text()
    assert ("def equalize(" in copy, "def round_weights(" in copy) == (True, False)


def test_the_file_keeps_what_another_script_imports(tmp_path):
    (tmp_path / "other.py").write_text(first := fixed(tmp_path, PLAIN))
    fixed(tmp_path, first, BIAS)
    assert "def round_weights(" in (tmp_path / "qdq_repairs.py").read_text()


def test_a_config_changes_in_the_same_edit(tmp_path):
    build = "XNNPACKQuantizer().set_global(get_symmetric_quantization_config("
    text = f"convert_pt2e(calibrate(prepare_pt2e(model, {build})))))\n"
    found = report_of(tmp_path, {"script.py": text}).conversions[0]
    report = report_for(CONFIGS["xnnpack, returned"], text, path=found.location.path)
    conversion = replace(report.conversions[0], location=found.location, repairs=found.repairs)
    fix = replace(ROUND, everywhere=("per-channel",))
    after = ast.unparse(ast.parse(edits_of(replace(report, runs=(conversion,)), fix)[0].after))
    assert f"prepared = prepare_pt2e(model, {build}is_per_channel=True)))\ninputs = record_inputs" in after
    title = "Use per-channel weights for all layers, and repair with error-compensating rounding"
    assert config_title(fix, conversion) == title


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("p = prepare_pt2e(m, q)\nq = [convert_pt2e(p) for _ in x]\n", "not a simple statement"),
        ("p = prepare_pt2e(m, q) if a else m\nconvert_pt2e(p)\n", "under a condition"),
        ("p = prepare_pt2e(m, q)\nf(p(x), convert_pt2e(p))\n", "another call first"),
        ("quantize_(net, config)\n", "set `inputs`"),
    ],
)
def test_what_cannot_be_written_has_code_to_paste(tmp_path, text, reason):
    with pytest.raises(NotEditableError, match=reason) as raised:
        fixed(tmp_path, text)
    assert "each_layer=[round_weights]" in ast.unparse(ast.parse(raised.value.snippet))


def test_a_foreign_file_is_left_alone(tmp_path):
    (tmp_path / "qdq_repairs.py").write_text("mine = 1\n")
    with pytest.raises(NotEditableError, match="that qdqlint did not write"):
        fixed(tmp_path, PLAIN)


HELPER = """def quantize(model):
    prepared = prepare_pt2e(model)
    return convert_pt2e(prepared)
prepare_pt2e = convert_pt2e = str
"""
STAND_IN = "record_inputs = round_weights = str\ndef repair_prepared(*_, **__): print('repaired')\n"


@pytest.mark.parametrize(
    ("files", "module"),
    [
        ({"run.py": "from helper import quantize\nquantize(1)\n", "helper.py": HELPER}, None),
        ({"run.py": "from lib import helper\nhelper.quantize(1)\n", "lib/helper.py": HELPER}, None),
        ({"run.py": "import lib\nlib.quantize(1)\n", "lib/__init__.py": HELPER}, None),
        ({"lib/run.py": "from .helper import quantize\nquantize(1)\n", "lib/helper.py": HELPER}, "lib.run"),
        ({"lib/run.py": f"{HELPER}quantize(1)\n"}, "lib.run"),
        ({"lib/__main__.py": f"{HELPER}quantize(1)\n"}, "lib"),
    ],
)
def test_the_file_is_found_and_other_scripts_get_no_repairs(tmp_path, files, module):
    report, (name, text) = report_of(tmp_path, files), next(iter(files.items()))
    (tmp_path / name).with_name("other.py").write_text(text)
    save(edits := edits_of(report, main_module=module))
    Path(edits[-1].path).write_text(STAND_IN)

    def printed(*arguments):
        return subprocess.check_output([sys.executable, "-BS", *arguments], cwd=tmp_path, text=True)

    assert printed("-m", module or "run") == "repaired\n"
    assert printed("-m", "lib.other" if module else "other") == ""


@pytest.mark.parametrize("command", [["git", "apply"], ["patch", "-p1"]])
def test_the_patch_creates_the_file(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    edits = edits_of(report_of(tmp_path, {"script.py": PLAIN}))
    subprocess.run(command, input=b"".join(map(patch, edits)), check=True)
    assert [Path(each.path).read_text() for each in edits] == [each.after for each in edits]


def test_both_files_are_written_or_neither(tmp_path):
    script, copy = edits_of(report_of(tmp_path, {"script.py": PLAIN}))
    Path(script.path).chmod(0o444)
    with pytest.raises(NotSavedError, match="read-only"):
        save([copy, script])
    assert [each.name for each in tmp_path.iterdir()] == ["script.py"]
    Path(script.path).chmod(0o644)
    Path(copy.path).write_text("mine = 1\n")
    with pytest.raises(NotSavedError, match="was created after"):
        save([script, copy])
    assert (Path(script.path).read_text(), Path(copy.path).read_text()) == (PLAIN, "mine = 1\n")
