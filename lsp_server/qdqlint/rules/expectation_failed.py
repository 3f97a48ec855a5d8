"""A count or a bound from `[tool.qdqlint.expect]` does not hold.

    expected at most 1 partition, found 2

Expectations let CI guard what a deployment relies on: the output SQNR, the number of partitions, and a
stage's operators, dtypes and annotations. `qdqlint inspect` prints the names and counts that there are. Mend
the model, or update the expectation. Each one applies to every lowering of the script. One whose stage is
never reached fails, unless the script itself failed or `--until` ended it.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from qdqlint.expectations import Expectations, ExpectedAnnotations, ExpectedCount
from qdqlint.report import Location, Lowering, Report
from qdqlint.report.lowering import AnnotationCount, Stage
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.wording import counted, decibels, listed
from qdqlint.settings import Settings

CODE = "expectation-failed"

_NOUNS = {
    "operators": "{}",
    "placeholder_dtypes": "{} placeholders",
    "operator_dtypes": "ops of dtype {}",
    "tosa_operators": "TOSA {}",
    "tosa_dtypes": "TOSA tensors of {}",
}


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    expect = settings.expect
    if expect.min_sqnr_db is not None:
        yield from _sqnr(report, expect.min_sqnr_db)
    for lowering in report.lowerings:
        yield from _stages(lowering, expect)
        yield from _partitions(lowering, expect.max_partitions)
    if not report.failure and not report.is_partial:  # Else the script may yet have got there.
        yield from _unreached(report, expect)


def _failed(place: Location | None, message: str, index: int | None, cause: Cause | None = None) -> Finding:
    return Finding(CODE, "error", place, message, cause, index)


def _sqnr(report: Report, least_db: float) -> Iterator[Finding]:
    expected = f"expected an output SQNR of at least {decibels(least_db)}"
    short = set()
    for index, conversion in enumerate(report.conversions):
        found_db = conversion.output.sqnr_db
        if found_db is None and not report.is_partial:
            yield _failed(conversion.location, f"{expected}, but it was not measured", index)
        elif found_db is not None and found_db < least_db:
            short.add(index)
            yield _failed(conversion.location, f"{expected}, found {decibels(found_db)}", index)
    for lowering in (each for each in report.lowerings if each.run not in short):
        figures = [(stage, db) for stage in lowering.stages if (db := stage.float_sqnr_db) is not None]
        for stage, found_db in figures[-1:]:
            if found_db < least_db:
                message = f"{expected}, found {decibels(found_db)} at the {stage.name} stage"
                yield _failed(lowering.location, message, lowering.run)


def _partitions(lowering: Lowering, most: int | None) -> Iterator[Finding]:
    delegation = lowering.delegation
    if most is not None and delegation and len(delegation.partitions) > most:
        message = f"expected at most {counted(most, 'partition')}, found {len(delegation.partitions)}"
        splitting = list(dict.fromkeys(op.site.layer for op in delegation.rejected if op.extra_partitions))
        cause = Cause("not-delegated", f"left on the CPU: {listed(splitting)}") if splitting else None
        yield _failed(lowering.location, message, lowering.run, cause)


def _stages(lowering: Lowering, expect: Expectations) -> Iterator[Finding]:
    for stage in filter(_was_made, lowering.stages):
        unmet = [_count(stage, each) for each in expect.counts if each.stage == stage.name]
        unmet += [_annotations(stage, each) for each in expect.annotations if stage.name == "transformed"]
        for message, cause in filter(None, unmet):
            place = stage.location or lowering.location
            yield _failed(place, f"{stage.name} stage: {message}", lowering.run, cause)


def _was_made(stage: Stage) -> bool:
    return not (stage.failure and stage.failure.during == "lowering")


def _count(stage: Stage, expected: ExpectedCount) -> tuple[str, Cause | None] | None:
    counts: dict[str, int] = getattr(stage, expected.table)
    found = sum(count for name, count in counts.items() if _names(expected.name, name))
    if expected.bounds.admit(found):
        return None
    nearest = [] if found else difflib.get_close_matches(expected.name, counts, n=3, cutoff=0.5)
    cause = Cause("similar", f"the stage has {listed(nearest)}") if nearest else None
    return f"expected {expected.bounds} {_NOUNS[expected.table].format(expected.name)}, found {found}", cause


def _names(given: str, name: str) -> bool:
    """`add` and `aten.add` both name `aten.add.Tensor`."""
    parts = name.split(".")
    return given in (name, ".".join(parts[:2]), ".".join(parts[1:]), *parts[1:2])


def _annotations(stage: Stage, expected: ExpectedAnnotations) -> tuple[str, Cause | None] | None:
    of_the_op = [each for each in stage.annotations if expected.op is None or _names(expected.op, each.op)]
    found = sum(each.count for each in of_the_op if _has_qspecs(each, expected))
    if expected.bounds.admit(found):
        return None
    qspecs = [f"inputs [{', '.join(expected.inputs)}]"] if expected.inputs is not None else []
    qspecs += [f"output {expected.output}"] if expected.output else []
    what = f"annotated {expected.op or 'ops'}" + f" with {' and '.join(qspecs)}" * bool(qspecs)
    others = [
        f"{each.count} with inputs [{', '.join(each.inputs)}] and output {each.output}"
        for each in of_the_op
        if expected.op and not _has_qspecs(each, expected)
    ]
    cause = Cause("similar", f"there are {listed(others)}") if others else None
    return f"expected {expected.bounds} {what}, found {found}", cause


def _has_qspecs(found: AnnotationCount, expected: ExpectedAnnotations) -> bool:
    def describes(given: str, qspec: str) -> bool:
        return set(given.split()) <= set(qspec.split())

    inputs = found.inputs if expected.inputs is None else expected.inputs
    if len(inputs) != len(found.inputs) or not describes(expected.output or "", found.output):
        return False
    return all(map(describes, inputs, found.inputs))


def _unreached(report: Report, expect: Expectations) -> Iterator[Finding]:
    needed: list[str] = [each.stage for each in expect.counts]
    needed += ["transformed"] * bool(expect.annotations) + ["lowered"] * (expect.max_partitions is not None)
    names = list(dict.fromkeys(needed))
    if names and not report.lowerings:
        place = report.conversions[-1].location if report.conversions else None
        yield _failed(place, f"expected {_stage_list(names)}, but no ExecuTorch lowering was seen", None)
    for lowering in report.lowerings:
        made = [stage.name for stage in lowering.stages if _was_made(stage)]
        if missing := [name for name in names if name not in made]:
            message = f"expected {_stage_list(missing)}, found only {listed(made, len(made))}"
            yield _failed(lowering.location, message, lowering.run)


def _stage_list(names: list[str]) -> str:
    return f"the {listed(names, len(names))} stage{'s' * (len(names) > 1)}"
