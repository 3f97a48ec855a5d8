import dataclasses
import json
import types
import typing

import msgpack
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from qdqlint.report import Report
from qdqlint.report.json_form import lowering_to_json, run_to_json
from qdqlint.report.plain import from_plain, to_plain

SCALARS = {int: st.integers(-(2**31), 2**31), float: st.floats(allow_nan=False), str: st.text(max_size=3)}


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
    max_examples=20,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(values(Report))
def test_a_report_survives_msgpack_and_makes_strict_json(report):
    assert from_plain(Report, msgpack.unpackb(msgpack.packb(to_plain(report)))) == report
    json.dumps([*map(run_to_json, report.runs), *map(lowering_to_json, report.lowerings)], allow_nan=False)
