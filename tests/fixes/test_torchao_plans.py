"""Plans for torchao, judged by running the edited script and reading each layer's real format."""

import ast
import dataclasses
import random
import re

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Candidate, ConfigSource, Conversion, Layer, Override, QParams, Report
from qdqlint.rules.fix_types import SetConfig
from tests.fixes.edited import PATH, builder_for, place

HEAD = """\
import torch
from torch import nn
from torchao.quantization import FqnToConfig, IntxWeightOnlyConfig, PerGroup, quantize_

KINDS = ["q_proj", "k_proj", "v_proj", "down_proj"]
blocks = [nn.ModuleDict({kind: nn.Linear(64, 2) for kind in KINDS}) for _ in range(12)]
model = nn.ModuleDict({"layers": nn.ModuleList(blocks), "head": nn.Linear(64, 2)})
config = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
"""
FILTERED = HEAD + 'quantize_(model, config, lambda module, name: name.endswith("_proj"))\n'
BY_NAME = 'quantize_(model, FqnToConfig({"head": None, %s}), filter_fn=None)\n'
SCRIPTS = {
    "filter": (FILTERED, "filter", "filter_fn"),
    "default": (HEAD + BY_NAME % '"_default": config', "global", "_default"),
    "parameters": (HEAD + BY_NAME % r'r"re:layers.*\.weight": config', "regex", r"re:layers.*\.weight"),
    "made elsewhere": (
        HEAD + "rules = FqnToConfig(dict(head=None, _default=config))\nquantize_(model, rules, None)\n",
        "global",
        "_default",
    ),
}
NAMES = [f"layers.{i}.{kind}_proj" for i in range(12) for kind in ("q", "k", "v", "down")]
FORMATS = {f"int{bits}-g{group}": (bits, group) for bits in (4, 6, 8) for group in (32, 64)}


def report_of(text, scope, pattern, runs=1):
    def weight(bits, group):
        return QParams(f"int{bits}", "per-group", symmetric=True, group_size=group)

    spelling = "IntxWeightOnlyConfig(weight_dtype=torch.int{}, granularity=PerGroup({}))"
    formats = tuple(
        Candidate(key, key, 0.0, weight=weight(*each), spelling=spelling.format(*each))
        for key, each in FORMATS.items()
    )
    layer = Layer("", "linear", True, weight_qparams=weight(4, 32), formats=formats, override=0)
    used = place(text, "quantize_")
    conversion = Conversion(
        "torchao",
        used,
        layers=tuple(dataclasses.replace(layer, fqn=name, module=name) for name in NAMES),
        modules=(*NAMES, "head", "layers", *(f"layers.{i}" for i in range(12))),
        overrides=(Override(scope, pattern, used, "quantize_", covered=tuple(NAMES), used=used),) * runs,
        config=ConfigSource("quantize_", used, used, used),
    )
    return Report(PATH, (conversion,), sources={PATH: text})


def edited(text, fix, scope="filter", pattern="filter_fn"):
    (edit,) = edits_for(fix, report_of(text, scope, pattern), builder_for(text))
    return edit.after


def real_formats(text):
    variables = {}
    exec(text, variables)
    weights = {name: variables["model"].get_submodule(name).weight for name in (*NAMES, "head")}
    return {
        name: f"{str(each.target_dtype)[6:]}-g{each.block_size[1]}" if hasattr(each, "qdata") else "float"
        for name, each in weights.items()
    }


def test_a_new_default_under_a_filter_is_one_word():
    assert edited(FILTERED, SetConfig(0, everywhere=("int6-g32",))) == FILTERED.replace("int4", "int6")


def test_a_config_under_an_alias_keeps_it_and_its_other_options():
    text = FILTERED.replace("IntxWeightOnlyConfig,", "IntxWeightOnlyConfig as Intx,")
    text = text.replace("IntxWeightOnlyConfig(", "Intx(").replace("(32))", "(32), scale_dtype=torch.half)")

    assert edited(text, SetConfig(0, everywhere=("int6-g32",))) == text.replace("int4", "int6")
    after = edited(text, SetConfig(0, {NAMES[0]: ("int8-g64",)}))
    wanted = "Intx(weight_dtype=torch.int8, granularity=PerGroup(64), scale_dtype=torch.half)"
    assert wanted in ast.unparse(ast.parse(after))
    assert after.count("IntxWeightOnlyConfig") == 1


def test_exceptions_are_written_by_pattern_with_each_config_named_once():
    layers = {name: ("int8-g64",) for name in NAMES if "down" in name}
    layers |= {f"layers.{i}.{kind}_proj": ("int8-g64",) for i in (0, 1, 11) for kind in "qkv"}
    assert edited(FILTERED, SetConfig(0, layers, ("int6-g32",))) == HEAD.replace("int4", "int6") + (
        "int8_g64 = IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=PerGroup(64))\n"
        "by_layer = {\n"
        '    r"re:layers\\.(0|1|11)\\.(q|k|v)_proj": int8_g64,\n'
        '    r"re:layers\\.\\d+\\.down_proj": int8_g64,\n'
        '    r"re:layers\\.\\d+\\.(q|k|v|down)_proj": config,\n'
        "}\n"
        "quantize_(model, FqnToConfig(by_layer), None)\n"
    )


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Config Deprecation")
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_layer_gets_its_format_and_a_second_plan_does_not_nest(name):
    (text, scope, pattern), rng = SCRIPTS[name], random.Random(0)
    expected = dict.fromkeys(NAMES, "int6-g32" if scope != "regex" else "int4-g32") | {"head": "float"}
    for default in (("int6-g32",), ()):
        plan = {each: rng.choice(["int8-g64", "int4-g64", "float"]) for each in rng.sample(NAMES, 30)}
        text = edited(
            text, SetConfig(0, {each: (key,) for each, key in plan.items()}, default), scope, pattern
        )
        expected |= plan
        assert real_formats(text) == expected, text
        assert max(map(len, text.splitlines())) <= 100
    assert ast.unparse(ast.parse(text)).count("FqnToConfig(") == 1 + (name == "made elsewhere")


@pytest.mark.parametrize("alias", ["", "ao."])
def test_a_second_plan_reuses_the_variables_of_the_first_and_leaves_no_name_wrong(alias):
    head = "import torchao.quantization as ao\n" if alias else "from torchao.quantization import quantize_\n"
    text = f"import torch\n{head}{alias}quantize_(model, other())\n"
    first = SetConfig(0, {NAMES[0]: ("int8-g64",), NAMES[7]: ("int4-g64",)}, ("int6-g32",))
    second = SetConfig(0, {NAMES[9]: ("int8-g64",)}, ("int8-g32",))

    text = edited(edited(text, first, "global", ""), second, "global", "_default")

    configs = re.findall(r"^(int\w+) = .*?torch\.(int\d).*?PerGroup\((\d+)", text, re.MULTILINE | re.DOTALL)
    assert sorted(name for name, *_ in configs) == ["int4_g64", "int8_g32", "int8_g64"]
    assert all(name == f"{dtype}_g{group}" for name, dtype, group in configs)
    assert '"_default": int8_g32' in text


def with_default(text, key):
    """The script's first config is the one that ran, and `int8` is a config of another class."""
    (conversion,) = report_of(text, "global", "").conversions
    override = dataclasses.replace(conversion.overrides[0], built=place(text, "IntxWeightOnlyConfig"))
    int8 = Candidate("int8", "int8", 0.0, spelling="Int8WeightOnlyConfig()")
    layers = tuple(dataclasses.replace(each, candidates=(int8,)) for each in conversion.layers)
    report = Report(PATH, (dataclasses.replace(conversion, overrides=(override,), layers=layers),))
    (edit,) = edits_for(SetConfig(0, everywhere=(key,)), report, builder_for(text))
    return edit.after


BY_FLAG = HEAD + "configs = dict(small=config, large=other())\nquantize_(model, configs[args.scheme])\n"


def test_a_new_default_leaves_a_flag_its_choice_of_configs():
    assert with_default(BY_FLAG, "int6-g32") == BY_FLAG.replace("int4", "int6")


@pytest.mark.parametrize(
    "text", [BY_FLAG, HEAD + "quantize_(model, config)\n"], ids=["by flag", "by variable"]
)
def test_a_config_keeps_its_class_only_if_its_fields_are_read(text):
    assert "config = Int8WeightOnlyConfig()" in with_default(text, "int8")

    after = with_default(text + "print(config.weight_dtype)\n", "int8")

    assert "config = IntxWeightOnlyConfig(weight_dtype=torch.int4" in after
    assert "quantize_(model, Int8WeightOnlyConfig())" in after


def test_a_line_that_makes_a_config_for_each_flag_stays():
    made = "configs = {size: IntxWeightOnlyConfig(torch.int4, PerGroup(size)) for size in (32, 64)}\n"
    assert made in with_default(made + "quantize_(model, configs[args.size])\n", "int6-g32")


def test_no_exception_is_written_where_unpacked_arguments_may_have_a_filter():
    with pytest.raises(NotEditableError, match="unpacked"):
        edited(
            HEAD + "quantize_(model, config, **more)\n", SetConfig(0, {NAMES[0]: ("float",)}), "global", ""
        )


def test_a_call_gets_no_new_default_that_none_of_its_layers_would_follow():
    layers = {name: ("int8-g64" if "down" in name else "int4-g64",) for name in NAMES}
    text = HEAD + "quantize_(model, config)\n"
    with_a_default = edited(text, SetConfig(0, layers, ("int6-g32",)), "global", "")
    assert with_a_default == edited(text, SetConfig(0, layers), "global", "")


def test_the_commonest_exception_becomes_the_default_of_a_call_that_has_no_other_layers():
    text = HEAD + "quantize_(model, config)\n"
    down = {name: ("int8-g64",) for name in NAMES if "down" in name}
    by_name = edited(text, SetConfig(0, dict.fromkeys(NAMES, ("int4-g64",)) | down), "global", "")
    assert by_name == edited(text, SetConfig(0, down, ("int4-g64",)), "global", "")


THREE_FORMATS = SetConfig(0, {NAMES[0]: ("int8-g64",), NAMES[5]: ("int6-g64",), NAMES[10]: ("int4-g64",)})


@pytest.mark.parametrize(
    ("given", "inside"),
    [
        ("config", []),
        ("IntxWeightOnlyConfig(DTYPE, PerGroup(32))", []),
        ("IntxWeightOnlyConfig(DTYPE, PerGroup(size))", ["base_config", "by_layer"]),
        ("IntxWeightOnlyConfig(DTYPE, PerGroup(sizes.pop()))", ["base_config", "by_layer"]),
        ("choose()", ["base_config", "by_layer"]),
    ],
)
def test_a_config_is_made_ahead_of_a_loop_unless_it_may_differ_between_rounds(given, inside):
    loop = f"for size in (32, 64):\n    with torch.no_grad():\n        quantize_(model, {given})\n"
    after = edited(f"{HEAD}DTYPE = torch.int4\nsizes = [32, 64]\n{loop}", THREE_FORMATS, "global", "")

    ahead, _, body = after.partition("for size in")
    assert re.findall(r"^ +(\w+) = ", body, re.MULTILINE) == inside
    assert all(f"\n{name} = " in ahead for name in ("int8_g64", "int6_g64", "int4_g64"))


def test_a_config_stays_behind_an_import_inside_the_loop():
    loop = "for _ in range(2):\n    from torchao.quantization import PerGroup\n    quantize_(model, config)\n"
    assert "\n    int8_g64 = " in edited(HEAD + loop, THREE_FORMATS, "global", "")


def test_a_call_whose_layers_keep_their_format_is_not_edited():
    fix = SetConfig(0, dict.fromkeys(NAMES, ("int4-g32",)), ("int6-g64",))
    assert edits_for(fix, report_of(*SCRIPTS["filter"]), builder_for(FILTERED)) == []


@pytest.mark.torch
def test_a_call_that_runs_with_one_filter_after_another_quantizes_no_layer_twice():
    text = HEAD + "for kind in KINDS:\n    quantize_(model, config, lambda _, name: name.endswith(kind))\n"
    fix = SetConfig(0, {NAMES[0]: ("int8-g64",), NAMES[1]: ("float",)})
    (edit,) = edits_for(fix, report_of(text, "filter", "filter_fn", runs=4), builder_for(text))

    formats, plain = real_formats(edit.after), real_formats(text)
    assert formats == plain | {NAMES[0]: "int8-g64", NAMES[1]: plain["head"]}


@pytest.mark.torch
def test_the_code_to_paste_leaves_in_float_what_a_hidden_filter_did():
    options = 'options = dict(filter_fn=lambda module, name: name.endswith("_proj"))\n'
    text = HEAD + options + "quantize_(model, config, **options)\n"
    default = SetConfig(0, everywhere=("int6-g32",))
    assert edited(text, default) == text.replace("int4", "int6")

    with pytest.raises(NotEditableError, match="unpacked") as refusal:
        edited(text, dataclasses.replace(default, layers={NAMES[0]: ("int8-g64",)}))

    wanted = dict.fromkeys(NAMES, "int6-g32") | {NAMES[0]: "int8-g64", "head": "float"}
    assert real_formats(HEAD + refusal.value.snippet) == wanted
