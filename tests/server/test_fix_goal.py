"""The arguments of `qdqlint.fix`."""

import pytest
from pygls.exceptions import JsonRpcInvalidParams

from qdqlint.planner.goal import Goal
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.server.fix_goal import goal_from
from qdqlint.settings import Settings


@pytest.mark.parametrize(
    ("arguments", "goal"),
    [
        ((), Goal(sqnr_db=20)),
        ((None, None, None), Goal(sqnr_db=20)),
        ((30,), Goal(sqnr_db=30)),
        ((None, 0.9), Goal(metric=0.9)),
        ((None, None, {}), Goal()),
        ((None, None, {"target-kl": 0.05, "allowFloat": True}), Goal(kl=0.05, allows_float=True)),
        ((None, None, {"no-repairs": True}), Goal(allows_repairs=False)),
        ((30, None, {"max_size": "2KB"}), Goal(sqnr_db=30, max_size=SizeLimit(2048, "bytes"))),
        ((None, None, {"maxSize": 4096, "targetMetric": None}), Goal(max_size=SizeLimit(4096, "bytes"))),
    ],
)
def test_goals(arguments, goal):
    assert goal_from(arguments, Settings()) == goal


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("30",), "must be a number"),
        ((None, None, "12MB"), "must be an object"),
        ((None, None, {"size": "12MB"}), "no goal 'size'"),
        ((None, None, {"maxSize": "large"}), "must look like 12MB"),
        ((None, None, {"targetKl": 0}), "more than 0"),
        ((None, None, {"targetSqnr": True}), "must be a number"),
        ((None, None, {"targetSqnr": float("nan")}), "must be a number"),
        ((None, None, {"allowFloat": "no"}), "true or false"),
        ((30, None, {"targetSqnr": 25}), "given twice"),
    ],
)
def test_a_bad_goal_is_named(arguments, complaint):
    with pytest.raises(JsonRpcInvalidParams, match=complaint):
        goal_from(arguments, Settings())
