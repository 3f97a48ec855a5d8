"""How an edit spells a `QConfig` in eager mode and under FX."""

import pytest

from qdqlint.rules.fix_types import SetConfig
from tests.fixes.dialects import CONFIGS, edit_of

HEAD = "import torch.ao.quantization as tq\nmodel.qconfig = "
TAIL = "\ntq.prepare(model)\n"
WEIGHT = "weight=tq.default_per_channel_weight_observer"


def edited(qconfig, *keys):
    after = edit_of(CONFIGS["eager"], HEAD + qconfig + TAIL, SetConfig(0, everywhere=keys)).after
    return after.removeprefix(HEAD).removesuffix(TAIL)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("tq.QConfig(mine, old)", f"tq.QConfig(activation=mine, {WEIGHT})"),
        ("QConfig(weight=old, activation=mine)", f"QConfig({WEIGHT}, activation=mine)"),
        ("base._replace(activation=mine)", f"tq.QConfig(activation=mine, {WEIGHT})"),
        ("base._replace(weight=old)", f"base._replace({WEIGHT})"),
        ("tq.QConfig(**observers)", f"tq.QConfig(**observers)._replace({WEIGHT})"),
        ("make(mine, old)", f"make(mine, old)._replace({WEIGHT})"),
    ],
)
def test_an_observer_that_is_replaced_leaves_the_code(before, after):
    assert edited(before, "per-channel") == after


def test_a_comment_in_the_constructor_stays():
    after = edited("tq.QConfig(\n    activation=mine,  # Tuned.\n    weight=old,\n)", "per-channel")
    assert after == f"tq.QConfig(\n    activation=mine,  # Tuned.\n    {WEIGHT},\n)"


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("eager", "model.qconfig = mine\ntq.prepare(model)\n"),
        ("fx", "mapping = QConfigMapping().set_global(mine)\nprepare_fx(model, mapping, inputs)\n"),
        ("fx, a dict", 'prepare_fx(model, {"": mine}, inputs)\n'),
    ],
)
@pytest.mark.parametrize("other_use", ["", "keep(mine)\n"])
def test_a_variable_is_changed_where_it_is_made_unless_it_has_another_use(name, use, other_use):
    head = "import torch.ao.quantization as tq\n"
    text = f"{head}mine = tq.QConfig(activation=a, weight=old)\n{use}{other_use}"
    after = edit_of(CONFIGS[name], text, SetConfig(0, everywhere=("per-channel",))).after

    if other_use:
        assert after == text.replace(use, use.replace("mine", f"mine._replace({WEIGHT})"))
    else:
        assert after == text.replace("weight=old", WEIGHT)
