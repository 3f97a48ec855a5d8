"""What is said of a fix before it has run."""

import math

import pytest

from qdqlint.fixes.estimates import Estimator
from qdqlint.fixes.titles import phrases
from qdqlint.report import Candidate, Conversion, Error, Layer, Output, Override, QParams
from qdqlint.rules.fix_types import SetConfig
from tests.fixes.dialects import CONFIGS, report_for


def conversion_of(name):
    return report_for(CONFIGS[name], CONFIGS[name].text).conversions[0]


@pytest.mark.parametrize(
    ("name", "keys", "steps"),
    [
        ("dynamic", ("per-channel", "float16"), ["use float16 weights and a float input for head"]),
        ("dynamic", ("float16", "per-channel"), ["use per-channel weights for head"]),
        ("fx", ("min-max", "dynamic"), ["use dynamic quantization for head"]),
        (
            "fx",
            ("per-channel", "min-max"),
            ["use per-channel weights for head", "use a min-max observer for head"],
        ),
    ],
)
def test_a_swap_that_a_later_one_replaces_is_not_listed(name, keys, steps):
    assert phrases(SetConfig(0, {"head": keys}), conversion_of(name)) == steps


@pytest.mark.parametrize(("is_dynamic", "left"), [(True, 0.1), (False, 0.8)])
def test_a_global_swap_away_from_static_activations_also_spares_the_ops_without_weights(is_dynamic, left):
    swap = Candidate(
        "swap", "", 40.0, 10 - 10 * math.log10(0.9), None, QParams("int8", dynamic=is_dynamic), True
    )
    weighted = {"weight_qparams": QParams("int8"), "impact": 0.15, "candidates": (swap,), "override": 0}
    layers = (
        *(Layer(name, "linear", True, **weighted) for name in "ab"),
        Layer("add", "add", True, impact=0.4, override=0),
        Layer("gelu", "gelu", False, impact=0.3, readers=("b",)),
    )
    override = Override("global", "", None, covered=("a", "b", "add"))
    conversion = Conversion("pt2e", None, output=Output(Error(10.0)), layers=layers, overrides=(override,))
    estimate = Estimator(conversion, 0).everywhere("swap")
    assert estimate.sqnr_db(conversion) == pytest.approx(10 - 10 * math.log10(left))
