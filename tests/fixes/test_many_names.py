"""Many layers in few words: patterns, lists, titles and the length of lines."""

import random
import re

import pytest

from qdqlint.fixes.name_lists import items_for, names_in
from qdqlint.fixes.patterns import patterns_of
from qdqlint.fixes.titles import config_title, phrases
from qdqlint.report import Candidate, Conversion, Layer, QParams
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.edits import edit_between
from qdqlint.source.text import Source
from qdqlint.source.wrapping import wrapped

PLACES = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "mlp.up_proj",
    "mlp.down_proj",
    "mlp.experts.0",
    "mlp.experts.1",
]
NAMES = [f"model.layers.{index}.{place}" for index in range(30) for place in PLACES]


@pytest.mark.parametrize("count", [1, 5, 60, 170, 180])
def test_patterns_and_lists_give_exactly_their_names(count):
    names = random.Random(count).sample(NAMES, count)
    regexes = [each.regex for each in patterns_of(names, NAMES)]
    assert sorted(name for regex in regexes for name in NAMES if re.fullmatch(regex, name)) == sorted(names)
    listing = f"[{', '.join(items_for(names, chr(34)))}]"
    assert sorted(eval(listing)) == sorted(names_in(Source(listing).tree.body[0].value.elts)) == sorted(names)


def test_long_names_do_not_split_a_pattern():
    block = "model.vision_tower.vision_model.encoder.layers"
    names = [f"{block}.{i}.attention.self.{x}" for i in range(6) for x in ("query", "key", "value")]
    assert list(map(str, patterns_of(names))) == [block + ".{0-5}.attention.self.{query,key,value}"]


def test_a_plan_is_named_by_its_formats_and_patterns():
    conversion = Conversion("torchao", None, modules=tuple(NAMES))
    layers = {name: ("int8-channel",) for name in NAMES if "down" in name}
    layers |= {f"model.layers.{i}.self_attn.{x}_proj": ("float",) for i in (0, 1, 2, 29) for x in "qk"}
    fix = SetConfig(0, layers, ("int6-g64",))
    assert phrases(fix, conversion) == [
        "use int6 weights in groups of 64 for all layers",
        "use int8 per-channel weights for model.layers.*.mlp.down_proj",
        "keep model.layers.{0-2,29}.self_attn.{q,k}_proj in float",
    ]
    assert (
        config_title(fix, conversion)
        == "Use int6 weights in groups of 64 for all layers, with other configs for 38 of them (8 in float)"
    )


def test_a_shortened_title_tells_of_layers_that_lose_bits():
    bits = {"int4-g32": 4, "int6-g32": 6, "int8-g32": 8}
    formats = tuple(
        Candidate(key, key, 20.0, weight=QParams("int8", quant_min=1, quant_max=2**n))
        for key, n in bits.items()
    )
    layers = tuple(
        Layer(name, "linear", True, weight_qparams=QParams("int8"), candidates=formats) for name in NAMES
    )
    keys = ["int8-g32"] * 15 + ["int6-g32"] * 4 + ["int4-g32"] * 2
    fix = SetConfig(0, {name: (key,) for name, key in zip(NAMES, keys, strict=False)})
    title = config_title(fix, Conversion("torchao", None, layers=layers, modules=tuple(NAMES)))
    assert title.endswith("for 15 layers, and other configs for 6 more (6 with fewer bits, down to 4)")


A, B = "a" * 50, "b" * 50


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        (f"x = f({A}, '{B[9:]}, #')  # why", f"x = f(\n    {A},\n    '{B[9:]}, #',\n)  # why"),
        (f"f(lambda m, n: {A}, {B})", f"f(\n    lambda m, n: {A},\n    {B},\n)"),
        (f"x = [{A} for i, j in {B}]", f"x = [\n    {A}\n    for i, j in {B}\n]"),
        (f"from {A} import {B}", f"from {A} import (\n    {B},\n)"),
        (f"x = '''\nf({A}, {B})'''", f"x = '''\nf({A}, {B})'''"),
    ],
    ids=["call", "lambda", "comprehension", "import", "string"],
)
def test_a_long_line_is_broken_as_ruff_would(line, broken):
    assert wrapped(edit_between("a.py", "pass\n", f"pass\n{line}\n")).after == f"pass\n{broken}\n"


def test_a_shortened_title_counts_the_float_layers_once():
    layers = tuple(Layer(name, "linear", True) for name in NAMES)
    keys = ["float"] * 15 + ["per-channel"] * 3 + ["min-max"] * 2 + ["dynamic"]
    fix = SetConfig(0, {name: (key,) for name, key in zip(NAMES, keys, strict=False)})
    title = config_title(fix, Conversion("pt2e", None, layers=layers, modules=tuple(NAMES)))
    assert title == "Keep 15 layers in float, and other configs for 6 more"
