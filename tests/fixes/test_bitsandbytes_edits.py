"""Edits of a `BitsAndBytesConfig` and of the library's layers, as text before and after."""

import ast

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Candidate, ConfigSource, Conversion, Layer, Override, Report
from qdqlint.rules.fix_types import SetConfig
from tests.fixes.edited import LAYOUTS, PATH, builder_for, place, text_after

NF4 = 'bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant='
SPELLINGS = {
    "nf4": f"{NF4}False",
    "nf4-double": f"{NF4}True",
    "to-4": f"load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, {NF4}False",
    "to-8": "load_in_8bit=True, llm_int8_threshold=6.0",
    "threshold": "llm_int8_threshold=6.0",
}
CANDIDATES = tuple(Candidate(key, key, 0.0, spelling=each, is_global=True) for key, each in SPELLINGS.items())
BLOCKS = [
    f"model.layers.{index}.{name}" for index in range(6) for name in ("attn.proj", "mlp.up", "mlp.proj")
]


def fix_of(key=None, floats=()):
    return SetConfig(0, dict.fromkeys(floats, ("float",)), (key,) if key else ())


def edited(text, fix, conversion):
    return text_after(edits_for(fix, Report(PATH, (conversion,)), builder_for(text)))


def loaded(text, has_list=False, function="BitsAndBytesConfig"):
    """Without a list, the default one keeps the head in float."""
    overrides = (Override("global", "", None), Override("name", "lm_head", None, excludes=True))
    layers = [Layer(x, "linear", True, x, override=0, candidates=CANDIDATES) for x in ("up", *BLOCKS)]
    layers.append(Layer("lm_head", "linear", False, "lm_head", override=int(has_list)))
    config = ConfigSource("transformers", place(text, function))
    return Conversion("bitsandbytes", None, layers=tuple(layers), overrides=overrides, config=config)


def built(text, **functions):
    layers = (
        Layer(name, "linear", True, name, definition=place(text, function), candidates=CANDIDATES)
        for name, function in functions.items()
    )
    return Conversion("bitsandbytes", None, layers=tuple(layers), config=ConfigSource("layers"))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("nf4", "load_in_4bit=True", 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'),
        ("nf4", "bnb_4bit_quant_type='fp4'", "bnb_4bit_quant_type='nf4'"),
        ("nf4", f"{NF4}True", f"{NF4}False"),
        (
            "nf4-double",
            '\n    bnb_4bit_quant_type="nf4",\n',
            '\n    bnb_4bit_quant_type="nf4",\n    bnb_4bit_use_double_quant=True,\n',
        ),
        (
            "to-8",
            f"load_in_4bit=True, {NF4}True, llm_int8_threshold=0.0",
            "load_in_8bit=True, llm_int8_threshold=6.0",
        ),
        ("to-8", '\n    load_in_4bit=True,\n    bnb_4bit_quant_type="nf4",\n', "\n    load_in_8bit=True,\n"),
        (
            "to-8",
            'bnb_4bit_quant_type="nf4", load_in_4bit=True',
            'bnb_4bit_quant_type="nf4", load_in_8bit=True',
        ),
        ("to-8", "load_in_4bit=small, load_in_8bit=not small", "load_in_4bit=False, load_in_8bit=True"),
    ],
)
def test_a_new_format_changes_only_its_own_arguments(key, before, after, layout):
    before, after = (layout(f"config = BitsAndBytesConfig({each})\n") for each in (before, after))
    assert edited(before, fix_of(key), loaded(before)) == after


def test_four_bits_compute_in_the_dtype_of_the_model():
    text = "BitsAndBytesConfig(True)\n"
    after = " ".join(edited(text, fix_of("to-4"), loaded(text)).split())
    assert after.startswith("import torch ")
    assert "False, load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_quant_type=" in after


@pytest.mark.parametrize(
    ("floats", "before", "after"),
    [
        (BLOCKS[:1], "", '["lm_head", "model.layers.0.attn.proj"]'),
        (BLOCKS[:1], "None", '["lm_head", "model.layers.0.attn.proj"]'),
        (["up"], "args.skip", '[*(args.skip or []), "lm_head", "up$"]'),
        (BLOCKS[:1], '["lm_head"]', '["model.layers.0.attn.proj", "lm_head"]'),
        (BLOCKS[2::3], "", '["lm_head", "mlp.proj"]'),
        (BLOCKS[2:14:3], "", '["lm_head", "model.layers.(0|1|2|3).mlp.proj"]'),
        (["up"], "", '["lm_head", "up$"]'),
    ],
)
def test_the_skip_list_keeps_the_head_and_selects_nothing_else(floats, before, after):
    text = f"BitsAndBytesConfig({before and 'llm_int8_skip_modules='}{before})\n"
    expected = f"BitsAndBytesConfig(llm_int8_skip_modules={after})\n"
    assert edited(text, fix_of(floats=floats), loaded(text, has_list="lm_head" in before)) == expected


@pytest.mark.parametrize(
    ("function", "fix", "before", "after"),
    [
        (
            "load",
            fix_of("to-8", ["up"]),
            'load(quantization_config={"load_in_4bit": True})',
            'load(quantization_config={"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "up$"], '
            '"load_in_4bit": False})',
        ),
        (
            "BitsAndBytesConfig",
            fix_of("nf4"),
            'options = {"bnb_4bit_quant_type": "fp4"}\nBitsAndBytesConfig(**options)',
            'options = {"bnb_4bit_quant_type": "nf4"}\nBitsAndBytesConfig(**options)',
        ),
        (
            "BitsAndBytesConfig",
            fix_of("nf4", ["up"]),
            "config = BitsAndBytesConfig()\nconfig.llm_int8_skip_modules = None",
            'config = BitsAndBytesConfig(bnb_4bit_quant_type="nf4")\n'
            'config.llm_int8_skip_modules = ["lm_head", "up$"]',
        ),
    ],
)
def test_a_value_is_changed_where_the_script_gives_it(function, fix, before, after):
    found = edited(f"{before}\n", fix, loaded(before, function=function))
    assert ast.unparse(ast.parse(found)) == ast.unparse(ast.parse(after))


def test_a_config_that_is_not_written_out_gets_code_to_paste():
    text = "from_pretrained(name, quantization_config=options)\n"
    with pytest.raises(NotEditableError) as caught:
        edited(text, fix_of("threshold", ["up"]), loaded(text, True, "from_pretrained"))
    assert caught.value.snippet == 'llm_int8_threshold=6.0, llm_int8_skip_modules=["up$", "lm_head"]'


def test_no_layer_gets_a_format_of_its_own():
    text = "BitsAndBytesConfig()\n"
    with pytest.raises(NotEditableError, match="one format"):
        edited(text, SetConfig(0, {"up": ("nf4",)}), loaded(text))


@pytest.mark.parametrize(
    ("fix", "function", "before", "after"),
    [
        (fix_of("nf4-double"), "Linear4bit", "Linear4bit(8, 8)", 'Linear4bit(8, 8, quant_type="nf4")'),
        (
            fix_of("nf4"),
            "LinearFP4",
            "bnb.nn.LinearFP4(8, 8)",
            "bnb.nn.LinearNF4(8, 8, compress_statistics=False)",
        ),
        (
            fix_of("threshold"),
            "Linear8bitLt",
            "Linear8bitLt(8, 8, True, False, 0)",
            "Linear8bitLt(8, 8, True, False, 6.0)",
        ),
        (
            fix_of("nf4-double"),
            "Linear4bit",
            "Linear4bit(8, 8).weight = Params4bit(old)",
            'Linear4bit(8, 8, quant_type="nf4").weight = Params4bit(old, quant_type="nf4")',
        ),
        (
            fix_of(floats=["a"]),
            "LinearNF4",
            "LinearNF4(n, 8, False, torch.half)",
            "nn.Linear(n, 8, bias=False)",
        ),
    ],
)
def test_a_layer_of_the_script_is_edited_where_it_is_built(fix, function, before, after):
    before, after = (f"from torch import nn\n{each}\n" for each in (before, after))
    assert edited(before, fix, built(before, a=function)) == after


def test_a_line_that_builds_other_layers_too_keeps_none_in_float():
    text = "layers = [Linear4bit(8, 8) for _ in range(2)]\n"
    with pytest.raises(NotEditableError, match="also builds b"):
        edited(text, fix_of(floats=["a"]), built(text, a="Linear4bit", b="Linear4bit"))
