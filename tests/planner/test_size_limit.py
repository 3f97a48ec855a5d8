from dataclasses import replace

import pytest

from qdqlint.planner.size_limit import SizeLimit
from tests.planner.models import layer, report

EMBEDDING = replace(
    layer("embed", 250, 1), quantized=False, weight_qparams=None, weight_count=0, weight_bytes=1000
)
(MODEL,) = report([layer("a", 8000, 0.1), EMBEDDING]).conversions


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12MB", 12 * 1024**2),
        (" 1.5 kb ", 1536),
        ("2GiB", 2 * 1024**3),
        ("7000", 7000),
        ("+5%", 5250),
        ("+0%", 5000),
        ("-10 %", 4500),
        ("+1KB", 6024),
        ("4.5bits", 5500),
        ("6 Bit", 7000),
    ],
)
def test_a_size_as_people_type_it(text, expected):
    assert SizeLimit.parse(text).bytes_for(MODEL) == expected


@pytest.mark.parametrize(
    ("text", "cause"), [("5%", "give it a"), ("big", "12MB"), ("", "12MB"), ("1,5MB", "12MB")]
)
def test_an_unclear_size_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        SizeLimit.parse(text)
