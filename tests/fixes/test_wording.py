"""What is said of a fix."""

from dataclasses import replace

import pytest

from qdqlint.fixes.effects import is_fitted_by_the_library
from qdqlint.fixes.titles import phrases
from qdqlint.fixes.verdict import comparison
from qdqlint.report import Inputs, Output
from qdqlint.report.history import History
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


def test_perplexities_are_compared_only_on_the_same_text():
    def with_perplexity(in_float, quantized):
        return replace(conversion_of("fx"), output=Output(float_perplexity=in_float, perplexity=quantized))

    before = with_perplexity(12.0, 14.0)
    assert "perplexity 14 → 13 (float: 12)" in comparison(before, with_perplexity(12.0, 13.0))
    assert "perplexity" not in comparison(before, with_perplexity(15.0, 15.5))


@pytest.mark.parametrize(("called", "held_out", "is_flattered"), [(0, 1, True), (2, 1, True), (1, 1, False)])
def test_gptq_is_flattered_only_by_an_output_on_its_calibration_data(called, held_out, is_flattered):
    inputs, history = Inputs("script", 4, held_out), History(called_batches=called)
    after = replace(conversion_of("fx"), inputs=inputs, history=history)
    assert is_fitted_by_the_library(SetConfig(0, repairs=("gptq",)), after) == is_flattered
