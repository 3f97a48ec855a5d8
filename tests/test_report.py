import json

import msgpack
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qdqlint import report as report_package
from qdqlint.report import Report
from qdqlint.report.json_form import run_to_json
from qdqlint.report.plain import from_plain, to_plain

st.register_type_strategy(int, st.integers(-(2**31), 2**31))
st.register_type_strategy(float, st.floats(allow_nan=False))


def filled(cls):
    """Every field, and not only those without a default."""
    return st.builds(cls, **dict.fromkeys(cls.__dataclass_fields__, ...))


for name in report_package.__all__:
    st.register_type_strategy(getattr(report_package, name), filled)


@settings(derandomize=True, max_examples=15, deadline=None, suppress_health_check=list(HealthCheck))
@given(filled(Report))
def test_a_report_survives_msgpack_and_makes_strict_json(report):
    assert from_plain(Report, msgpack.unpackb(msgpack.packb(to_plain(report)))) == report
    json.dumps([run_to_json(run) for run in report.runs], allow_nan=False)
