"""What the last edit that changed a conversion's results did to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qdqlint.page.diffs import diff_of
from qdqlint.page.plain import Json, figure
from qdqlint.page.subject import Subject
from qdqlint.report import Output
from qdqlint.report.output_state import state_of
from qdqlint.report.serialization import to_plain
from qdqlint.rules.wording import decibels, number, percent, size
from qdqlint.session.earlier import count_problems

_OTHER_FLOAT_OUTPUT = (
    "The float model or its inputs may have changed too. Each output figure is against the float model of "
    "its own run, so no gain is shown."
)
_UNMEASURED = {"not-measured": "not measured", "not-finite": "NaN or inf", "identical": "exact"}


@dataclass(frozen=True)
class _Pair:
    """One figure before and after the edit."""

    name: str
    before: str
    after: str
    difference: str | None = None
    is_better: bool | None = None


def before_and_after(subject: Subject, index: int) -> Json | None:
    report, earlier = subject.view.report, subject.record and subject.record.earlier
    if not (earlier and (then := earlier.counterpart(index, report))):
        return None
    now, problems = report.conversions[index], count_problems(subject.view, index)
    is_alike = then.has_the_float_output_of(now)
    pairs = list(_quality_pairs(then.output, now.output))
    if not is_alike:
        pairs = [_Pair(each.name, each.before, each.after) for each in pairs]
    growth = now.weight_bytes - then.weight_bytes
    pairs.append(_Pair("Size", size(then.weight_bytes), size(now.weight_bytes), size(growth, signed=True)))
    pairs.append(
        _pair("Errors and warnings", then.problems, problems, "{:,.0f}".format, "{:+,.0f}".format, -1)
    )
    edited = ((path, text, report.sources.get(path, text)) for path, text in earlier.sources.items())
    return {
        "measuredAt": earlier.created_at,
        "pairs": to_plain(pairs),
        "caveat": None if is_alike else _OTHER_FLOAT_OUTPUT,
        "diffs": [diff_of(path, old, new, report.script) for path, old, new in edited if old != new],
        "point": _point(then.output, then.weight_bytes) if is_alike else None,
        "local": [figure(then.local_sqnr_db.get(layer.fqn)) for layer in now.layers] if is_alike else None,
    }


def _point(output: Output, weight_bytes: int) -> Json:
    sqnr_db = output.sqnr_db if state_of(output) == "measured" else None
    return {"bytes": weight_bytes, "sqnr": figure(sqnr_db), "kl": figure(output.kl_divergence)}


def _quality_pairs(old: Output, new: Output) -> Iterator[_Pair]:
    """The one that fixes are ranked by comes first."""
    if not (state_of(old) == state_of(new) == "measured" and old.total and new.total):
        before, after = (_UNMEASURED.get(state_of(each)) or decibels(each.sqnr_db) for each in (old, new))
        yield _Pair("Output SQNR", before, after)
        return
    if (was := old.kl_divergence) and new.kl_divergence is not None:
        yield _pair(
            "KL divergence", was, new.kl_divergence, number, lambda change: f"{change / was:+.0%}", -1
        )
    yield _pair("Output SQNR", old.total.sqnr_db, new.total.sqnr_db, decibels, "{:+.1f} dB".format, 1)
    if old.quantized_metric is not None and new.quantized_metric is not None:
        yield _Pair("Metric", number(old.quantized_metric), number(new.quantized_metric))
    if (agreed := _agreement(old)) is not None and (agrees := _agreement(new)) is not None:
        yield _pair(
            "Top-1 agreement", agreed, agrees, percent, lambda change: f"{100 * change:+.1f} points", 1
        )


def _agreement(output: Output) -> float | None:
    return output.top1_agreement if output.next_token_agreement is None else output.next_token_agreement


def _pair(
    name: str,
    before: float,
    after: float,
    written: Callable[[float], str],
    signed: Callable[[float], str],
    better_sign: int,
) -> _Pair:
    if written(before) == written(after):
        return _Pair(name, written(before), written(after), "unchanged")
    return _Pair(
        name, written(before), written(after), signed(after - before), better_sign * (after - before) > 0
    )
