"""What is said of a fix before it has run."""

import pytest

from qdqlint.fixes.titles import phrases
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
