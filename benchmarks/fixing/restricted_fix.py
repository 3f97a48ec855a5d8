"""`qdqlint fix --max-size` with only some formats to choose from, for which the CLI has no flag."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from qdqlint.planner.size_limit import SizeLimit
from qdqlint.report import Layer, Report
from qdqlint.session.cache import Cache
from qdqlint.session.fixing.fixer import Fixer, bring_up_to_date, goal_of
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings


def _restricted(report: Report, keys: Collection[str]) -> Report:
    def with_keys(layer: Layer) -> Layer:
        candidates = tuple(each for each in layer.candidates if each.key in keys)
        formats = tuple(each for each in layer.formats if each.key in keys)
        return replace(layer, candidates=candidates, formats=formats)

    (conversion,) = report.conversions
    return replace(report, runs=(replace(conversion, layers=tuple(map(with_keys, conversion.layers))),))


def _fixed_text(session: Session, keys: Collection[str], max_size: str) -> str:
    goal = goal_of(session.settings, max_size=SizeLimit.parse(max_size), allows_repairs=False)
    result = Fixer(session, goal, RunCallbacks()).search()
    fix = result.models[0].after.fix
    if others := set(fix.everywhere or ()).union(*fix.layers.values()).difference(keys):
        raise RuntimeError(f"the plan uses other formats: {others}")
    return result.edits[0].after if result.edits else Path(session.target.script).read_text()


def main() -> None:
    request = json.load(sys.stdin)
    script, keys = Path(request["script"]), request["keys"]
    workers = Workers(warm=True)
    try:
        settings = Settings(cwd=str(script.parent))
        session = Session(Target.of_script(str(script)), settings, workers, Cache(Path(request["cache"])))
        bring_up_to_date(session, RunCallbacks())
        assert session.record
        session.record = replace(session.record, report=_restricted(session.record.report, keys))
        print(json.dumps([_fixed_text(session, keys, each) for each in request["max_sizes"]]))
    finally:
        workers.close()


if __name__ == "__main__":
    main()
