"""A lowering as tables of text, the same in the terminal, the hover and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qdqlint.report import Lowering
from qdqlint.report.lowering import Delegation, Estimate, Stage, StageComparison
from qdqlint.rules.wording import counted, decibels, listed, number, percent, size

_NONE = "–"


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of text, which each front end draws in its own way."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    text_columns: int = 1
    """The columns after these hold figures."""


def headline(lowering: Lowering) -> list[str]:
    parts = []
    if delegation := lowering.delegation:
        total = delegation.delegated + delegation.not_delegated
        parts.append(counted(len(delegation.partitions), "partition"))
        parts.append(f"{delegation.delegated:,} of {counted(total, 'op')} delegated")
    for stage in [each for each in lowering.stages if each.float_sqnr_db is not None][-1:]:
        parts.append(f"{stage.name} output {decibels(stage.float_sqnr_db)} against float")
    if lowering.estimates:
        parts.append(f"an estimated {sum(each.cycles for each in lowering.estimates):,} cycles")
    return parts


def notes(lowering: Lowering) -> list[str]:
    """What was not run, or failed."""
    skipped: dict[str, list[str]] = {}
    for stage in lowering.stages:
        if stage.not_run and not stage.failure:
            skipped.setdefault(stage.not_run, []).append(stage.name)
    return [
        *(f"{stage.name} failed: {stage.failure.message}" for stage in lowering.stages if stage.failure),
        *(f"{listed(names, len(names))} not run: {reason}" for reason, names in skipped.items()),
        *lowering.notes,
    ]


def tables(lowering: Lowering) -> list[Table]:
    """What matters most comes first. None is empty."""
    stages = lowering.stages
    found = [
        _stages(lowering),
        *(_delegation(lowering.delegation) if lowering.delegation else ()),
        _estimates(lowering.estimates),
        _by_stage("Operators", "operator", {each.name: each.operators for each in stages}),
        _by_stage("Placeholder dtypes", "dtype", {each.name: each.placeholder_dtypes for each in stages}),
        _by_stage("Operator dtypes", "dtype", {each.name: each.operator_dtypes for each in stages}),
        _annotations(stages),
        _by_stage("TOSA operators", "operator", {each.name: each.tosa_operators for each in stages}),
        _by_stage("TOSA dtypes", "dtype", {each.name: each.tosa_dtypes for each in stages}),
        _layer_estimates(lowering.estimates),
    ]
    return [table for table in found if table.rows]


def _stages(lowering: Lowering) -> Table:
    tolerance = lowering.tolerance
    title = (
        f"Stages, on {counted(lowering.batches, 'batch', 'batches')}, within "
        f"atol {tolerance.atol:g}, rtol {tolerance.rtol:g} and qtol {tolerance.qtol:g}"
    )
    rows = [
        (
            stage.name,
            stage.ran_on or _NONE,
            _outcome(stage),
            decibels(stage.comparison.sqnr_db if stage.comparison else None),
            _error(stage.comparison),
            decibels(stage.float_sqnr_db),
        )
        for stage in lowering.stages
    ]
    return Table(title, ("stage", "ran on", "result", "to previous", "worst error", "to float"), rows, 3)


def _outcome(stage: Stage) -> str:
    comparison = stage.comparison
    if stage.failure:
        return "failed" + (f" at {stage.failure.site.layer}" if stage.failure.site else "")
    if not stage.ran_on:
        return "not run"
    if not comparison or not comparison.deviation:
        return _NONE
    if comparison.is_mismatch:
        return "mismatch" + (f" at {comparison.divergence.site.layer}" if comparison.divergence else "")
    return "rounding adds up" if comparison.accumulated else "matches"


def _error(comparison: StageComparison | None) -> str:
    deviation = comparison.deviation if comparison else None
    if not deviation or deviation.malformed:
        return _NONE
    if deviation.step and deviation.error:
        steps = number(deviation.error / deviation.step)
        return f"{steps} step{'s' * (steps != '1')}"
    return number(deviation.error)


def _delegation(delegation: Delegation) -> Iterator[Table]:
    rejected = [
        (each.site.layer, each.op, each.reason or "no reason given", str(each.extra_partitions))
        for each in delegation.rejected
    ]
    yield Table("Left on the CPU", ("layer", "operator", "reason", "extra partitions"), rejected, 3)
    partitions = [
        (str(index), each.backend, _span(each.layers), f"{each.ops:,}")
        for index, each in enumerate(delegation.partitions)
    ]
    yield Table("Partitions", ("partition", "backend", "layers", "ops"), partitions, 3)
    ordered = sorted(delegation.operators, key=lambda each: (-each.not_delegated, -each.delegated, each.op))
    rows = [(each.op, f"{each.delegated:,}", f"{each.not_delegated:,}") for each in ordered]
    total = ("total", f"{delegation.delegated:,}", f"{delegation.not_delegated:,}")
    yield Table("Delegation", ("operator", "delegated", "not delegated"), [total, *rows])


def _span(layers: Sequence[str]) -> str:
    return f"{layers[0]} … {layers[-1]} ({len(layers)})" if len(layers) > 3 else ", ".join(layers)


def _by_stage(title: str, noun: str, counts: dict[str, dict[str, int]]) -> Table:
    columns = {stage: column for stage, column in counts.items() if column}
    totals = sum(map(Counter, columns.values()), Counter[str]())
    names = sorted(totals, key=lambda name: (-totals[name], name))
    rows = [
        (name, *(f"{column[name]:,}" if name in column else _NONE for column in columns.values()))
        for name in names
    ]
    return Table(title, (noun, *columns), rows)


def _annotations(stages: Sequence[Stage]) -> Table:
    counts = sorted((each for stage in stages for each in stage.annotations), key=lambda each: -each.count)
    rows = [(each.op, ", ".join(each.inputs) or _NONE, each.output, f"{each.count:,}") for each in counts]
    return Table("Annotations", ("operator", "input qspecs", "output qspec", "count"), rows, 3)


def _estimates(estimates: Sequence[Estimate]) -> Table:
    areas = list(dict.fromkeys(area for each in estimates for area in each.memory_bytes))
    rows = [
        (
            str(index),
            f"{each.cycles:,}",
            f"{each.npu_cycles:,}",
            f"{number(each.inference_time_s * 1000)} ms",
            f"{each.macs:,}",
            *(size(each.memory_bytes.get(area, 0)) for area in areas),
        )
        for index, each in enumerate(estimates)
    ]
    setup = (word for each in estimates for word in (each.accelerator, each.system_config, each.memory_mode))
    title = f"Vela's estimates for {', '.join(filter(None, dict.fromkeys(setup)))}"
    return Table(title, ("partition", "cycles", "NPU cycles", "time", "MACs", *areas), rows)


def _layer_estimates(estimates: Sequence[Estimate]) -> Table:
    layers = sorted((layer for each in estimates for layer in each.layers), key=lambda each: -each.cycles)
    total = sum(each.cycles for each in layers)
    rows = [
        (
            each.site.layer if each.site else each.name,
            each.op,
            f"{each.cycles:,}",
            percent(each.cycles / total if total else None),
            f"{each.macs:,}",
            size(each.sram_bytes),
        )
        for each in layers
    ]
    return Table("Vela's estimates by layer", ("layer", "NPU op", "cycles", "share", "MACs", "SRAM"), rows, 2)
