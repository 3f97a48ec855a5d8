"""ModelOpt's configs, as text before and after."""

import random
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.globs import globs_of
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Candidate, ConfigSource, Conversion, Layer, Location, Override, QParams, Report
from qdqlint.rules.fix_types import SetConfig
from tests.fixes.edited import LAYOUTS, PATH, builder_for, place, script, text_after

NAMES = [f"layers.{i}.{kind}_proj" for i in range(12) for kind in ("q", "k", "v", "down")]
SPELLINGS = {
    "int8": {"weight_quantizer": {"num_bits": 8, "axis": 0}},
    "int4-g64": {"weight_quantizer": {"num_bits": 4, "block_sizes": {-1: 64}}},
    "awq": {"algorithm": "awq_lite"},
}
STOCK = "mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG"
ONE, AWQ = SetConfig(0, {"layers.0.q_proj": ("float",)}), SetConfig(0, everywhere=("awq",))
OFF = '{"quantizer_name": "layers.0.q_proj.*", "enable": False}'


def edited(text, fix, dialect="list", prefixes=("",)):
    used = place(text, "quantize")
    lines = (number for number, line in enumerate(text.splitlines(), 1) if "*weight_quantizer" in line)
    default = Override("global", "*weight_quantizer", Location(PATH, next(lines, used.line)), taken=(*NAMES,))
    candidates = tuple(Candidate(key, key, 0.0, spelling=repr(each)) for key, each in SPELLINGS.items())
    known = {"weight_qparams": QParams("int4"), "weight_bytes": 1, "candidates": candidates, "override": 0}
    layers = (*(Layer(x, "linear", True, x, **known) for x in NAMES), Layer("head", "linear", False, "head"))
    config = ConfigSource(dialect, used=used)
    overrides = [replace(default, used=used, prefix=x) for x in prefixes]
    conversion = Conversion("modelopt", used, layers=layers, overrides=(*overrides,), config=config)
    return text_after(edits_for(fix, Report(PATH, (conversion,)), builder_for(text)))


CASES = {
    "another stock config": (AWQ, f"mtq.quantize(m, {STOCK})", "mtq.quantize(m, mtq.INT4_AWQ_CFG)"),
    "a stock config is copied": (
        SetConfig(0, dict.fromkeys(NAMES[3::4], ("int8",)), ("awq", "int4-g64")),
        f"import mtq\nmtq.quantize(m, {STOCK})",
        """
        import copy

        import mtq
        config = copy.deepcopy(mtq.INT4_AWQ_CFG)
        config["quant_cfg"] += [
            {"quantizer_name": "*_proj.weight_quantizer", "cfg": {"num_bits": 4, "block_sizes": {-1: 64}}},
            {"quantizer_name": "*down_proj.weight_quantizer", "cfg": {"num_bits": 8, "axis": 0}},
        ]
        mtq.quantize(m, config)""",
    ),
    "another name for a stock config is no copy": (
        ONE,
        f'import copy\ncfg = {STOCK}\ncfg["quant_cfg"] += [a]\nmtq.quantize(m, cfg)',
        f"""
        import copy
        cfg = {STOCK}
        cfg["quant_cfg"] += [a]
        config = copy.deepcopy(cfg)
        config["quant_cfg"] += [
            {OFF},
        ]
        mtq.quantize(m, config)""",
    ),
    "a list that was added": (
        ONE,
        'cfg = deepcopy(base)\ncfg["quant_cfg"] += [\n    a,\n]\ncfg["algorithm"] = b\nmtq.quantize(m, cfg)',
        f'cfg = deepcopy(base)\ncfg["quant_cfg"] += [\n    a,\n    {OFF},\n]\ncfg["algorithm"] = b\n'
        "mtq.quantize(m, cfg)",
    ),
    "after an append": (
        ONE,
        'cfg = deepcopy(base)\ncfg["quant_cfg"].append(a)\nmtq.quantize(m, cfg)',
        f'cfg = deepcopy(base)\ncfg["quant_cfg"].append(a)\ncfg["quant_cfg"] += [\n    {OFF},\n]\n'
        "mtq.quantize(m, cfg)",
    ),
    "a copy that serves a loop": (
        AWQ,
        "import copy\ncfg = deepcopy(base)\nfor m in models:\n    mtq.quantize(m, cfg)",
        "import copy\ncfg = deepcopy(base)\nfor m in models:\n    config = copy.deepcopy(cfg)\n"
        '    config["algorithm"] = "awq_lite"\n    mtq.quantize(m, config)',
    ),
    "a lambda": (
        SetConfig(0, ONE.layers, ("awq",)),
        f"f = lambda m: mtq.quantize(m, {STOCK})",
        f"""
        f = lambda m: mtq.quantize(
            m,
            {{
                **mtq.INT4_AWQ_CFG,
                "quant_cfg": [
                    *mtq.INT4_AWQ_CFG["quant_cfg"],
                    {OFF},
                ],
            }},
        )""",
    ),
    "a literal's own entries": (
        SetConfig(0, ONE.layers, ("awq", "int8")),
        """
        CFG = {
            "quant_cfg": [
                {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": 4}},
            ],
            "algorithm": "max",
        }
        def main():
            mtq.quantize(m, CFG)""",
        f"""
        CFG = {{
            "quant_cfg": [
                {{"quantizer_name": "*weight_quantizer", "cfg": {{"num_bits": 8, "axis": 0}}}},
                {OFF},
            ],
            "algorithm": "awq_lite",
        }}
        def main():
            mtq.quantize(m, CFG)""",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("fix", "before", "after"), CASES.values(), ids=CASES)
def test_an_edit(fix, before, after, layout):
    before, after = (layout(script(each) + "\nif done:\n    pass\n") for each in (before, after))
    assert edited(before, fix) == after


def test_the_older_form_stays_a_dict():
    before = "c = {'quant_cfg': {'*weight_quantizer': {'num_bits': 4}}}\nmtq.quantize(m, c)\n"
    assert edited(before, ONE, "dict") == before.replace("4}", "4}, 'layers.0.q_proj.*': {'enable': False}")


def test_a_computed_config_in_a_comprehension_gets_code_to_paste():
    with pytest.raises(NotEditableError) as error:
        edited("models = [mtq.quantize(m, chosen()) for m in models]\n", ONE)
    assert OFF in error.value.snippet


@pytest.mark.parametrize("member", ["weight_quantizer", "*"])
def test_globs_match_their_names_and_no_others(member):
    names, generator = [*NAMES, "head", "odd[1]", "layers.1.q_proj.inner"], random.Random(0)
    for count in range(1, len(names)):
        chosen = generator.sample(names, count)
        if member == "*" and "layers.1.q_proj" in chosen:  # A glob for all its members takes its children.
            chosen = list({*chosen, names[-1]})
        globs = globs_of(chosen, set(names) - set(chosen), member)
        assert {x for x in names if any(fnmatchcase(f"{x}.weight_quantizer", y) for y in globs)} == set(
            chosen
        )


def test_globs_are_few():
    chosen = [x for x in NAMES if x[-6] in "qk" or x in ("layers.2.down_proj", "layers.3.down_proj")]
    assert globs_of(chosen, set(NAMES) - set(chosen)) == ["*[qk]_proj", "layers.[23].down_proj"]


@pytest.mark.parametrize(
    ("prefixes", "name"), [(["layers"], "1.q_proj"), ([f"layers.{i}" for i in range(12)], "q_proj")]
)
def test_a_config_for_a_submodule_names_layers_from_there(prefixes, name):
    fix = SetConfig(0, {"layers.1.q_proj": ("float",)})
    after = edited(f"import mtq\nmtq.quantize(part, {STOCK})\n", fix, prefixes=prefixes)
    assert f'{{"quantizer_name": "{name}.*", "enable": False}}' in after
