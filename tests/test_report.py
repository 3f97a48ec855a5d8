import dataclasses
import json
import math
import types
import typing

import msgpack
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from qdqlint.report import Report
from qdqlint.report.baseline import read_baseline
from qdqlint.report.json_form import SCHEMA, conversion_to_json, lowering_to_json
from qdqlint.report.serialization import MalformedError, from_plain, to_plain

SURROGATES = {"unicode_errors": "surrogatepass"}
SCALARS = {
    int: st.integers(-(2**31), 2**31),
    float: st.floats() | st.sampled_from([math.nan, math.inf, -math.inf]),
    # A user's key may be the name of one of our fields.
    str: st.text(max_size=3) | st.sampled_from(["\udce9", "\ud800", "🙂\0", "tree", "override"]),
}


def values(hint):
    """Fills every field and every container, and keeps each small."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values(each) for name, each in typing.get_type_hints(hint).items()})
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values, arguments))
    if origin is tuple:
        return st.tuples(*(values(each) for each in arguments if each is not ...))
    if origin is dict:
        return st.dictionaries(SCALARS[str], values(arguments[1]), min_size=1, max_size=1)
    return SCALARS[hint] if hint in SCALARS else st.from_type(hint)


# Shrinking so large a value takes minutes.
@settings(
    derandomize=True,
    max_examples=30,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(values(Report))
def test_a_report_survives_each_of_its_forms(report):
    plain = to_plain(report)
    unpacked = msgpack.unpackb(msgpack.packb(plain, **SURROGATES), **SURROGATES)
    for data in (plain, unpacked):
        assert repr(from_plain(Report, data)) == repr(report)  # NaN equals nothing.

    conversions, lowerings = (
        [*map(conversion_to_json, report.conversions)],
        [*map(lowering_to_json, report.lowerings)],
    )
    text = json.dumps({"schema": SCHEMA, "runs": conversions, "lowerings": lowerings}, allow_nan=False)
    (conversion,), (written,), (baseline,) = (
        report.conversions,
        json.loads(text)["runs"],
        read_baseline(text.encode()),
    )
    (layer,) = conversion.layers
    assert written["output"]["parts"].keys() == conversion.output.parts.keys()
    assert (written["layers"][0]["fqn"], written["layers"][0]["impact"]) == (layer.fqn, finite(layer.impact))
    assert baseline.sqnr_db == finite(conversion.output.sqnr_db)
    if layer.local or layer.weight:
        assert baseline.layers.get(layer.fqn) == finite(layer.own_sqnr_db)


def finite(figure):
    return figure if figure is not None and math.isfinite(figure) else None


@pytest.mark.parametrize("figure", ["NaN", "-Infinity", '"20"', "[" * 100_000], ids=lambda each: each[:9])
def test_a_baseline_that_no_run_could_fall_short_of_is_refused(figure):
    text = f'{{"schema": 1, "runs": [{{"layers": [], "output": {{"sqnr_db": {figure}}}}}]}}'
    with pytest.raises(MalformedError):
        read_baseline(text.encode())
