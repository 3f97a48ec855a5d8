"""`fix` against the best one-line edit of the global config that is no larger."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from benchmarks.fixing.hand_edits import AS_IT_IS, CASES
from benchmarks.fixing.judge import Result, judge
from benchmarks.fixing.processes import ask
from benchmarks.fixing.project import Fixed, growth, project_of
from benchmarks.fixing.table import heading, row, verdict

_SIZE_LEEWAY = 1.01
_TIE_DB = 0.05
_CLEARLY_BETTER_DB = 1.0
_LOWERED_LEEWAY = 1.03
_NO_FLAGS = "no flags"


@dataclass(frozen=True)
class Contest:
    """One run of `fix`, with the hand edit that it has to match."""

    case: str
    goal: str
    fixed: Fixed
    ours: Result
    hand_edit: str
    theirs: Result
    fits: bool

    @property
    def lead_db(self) -> float:
        return self.ours.quality_db - self.theirs.quality_db


def _hand_results(name: str) -> dict[str, Result]:
    edits = CASES[name].edits
    return dict(zip(edits, judge(list(edits.values())), strict=True))


def _contests(name: str) -> list[Contest]:
    """The last is of `fix` as a user runs it. The others show what its choice of formats does alone."""
    case, hand = CASES[name], _hand_results(name)
    start = hand[AS_IT_IS].packed_bytes
    with project_of(case.script) as project:
        runs = [("formats alone", _SIZE_LEEWAY * start, project.fix("--no-repairs"))]
        for edit in case.sizes_of:
            size = hand[edit].packed_bytes
            fixed = project.fix("--no-repairs", "--max-size", growth(start, size))
            runs.append((f"formats alone, size of {edit}", size, fixed))
        runs.append((_NO_FLAGS, _SIZE_LEEWAY * start, project.fix()))
    contests = []
    for (goal, budget, fixed), ours in zip(runs, judge([fixed.script for *_, fixed in runs]), strict=True):
        no_larger = (
            edit for edit, each in hand.items() if each.packed_bytes <= max(budget, ours.packed_bytes)
        )
        best = max(no_larger, key=lambda edit: hand[edit].quality_db)
        fits = ours.packed_bytes <= _SIZE_LEEWAY * budget
        contests.append(Contest(name, goal, fixed, ours, best, hand[best], fits))
    return contests


def _program(facts: dict[str, float]) -> str:
    megabytes, time_ms = facts["pte_bytes"] / (1 << 20), 1000 * facts["time_s"]
    return f"{facts['delegated']} layers, {megabytes:.2f} MB, {time_ms:.0f} ms"


def _compare_lowered(contest: Contest) -> None:
    scripts = contest.fixed.script, CASES[contest.case].edits[contest.hand_edit]
    (ours, theirs), _ = ask("lowering", [asdict(each) for each in scripts])
    size, time = (ours[key] / theirs[key] for key in ("pte_bytes", "time_s"))
    row(
        contest.case,
        contest.goal,
        _program(theirs),
        _program(ours),
        verdict(
            f"size {size:.3f}×, time {time:.3f}×",
            ours["delegated"] >= theirs["delegated"] and max(size, time) <= _LOWERED_LEEWAY,
        ),
        f"no fewer layers, at most {_LOWERED_LEEWAY}×",
    )


def show_rivals(names: Sequence[str]) -> None:
    judge([script for name in names for script in CASES[name].edits.values()])
    heading("case", "hand edit", "result")
    for name in names:
        for edit, result in _hand_results(name).items():
            row(name, edit, result)


def compare(names: Sequence[str]) -> None:
    heading("case", "goal", "best hand edit", "`fix`", "its time", "lead", "target")
    contests: list[Contest] = []
    for name in names:
        for each in _contests(name):
            contests.append(each)
            row(
                name,
                each.goal,
                f"{each.hand_edit}: {each.theirs}",
                f"{each.fixed.title}: {each.ours}",
                each.fixed.times,
                verdict(f"{each.lead_db:+.2f} dB", each.fits and each.lead_db >= -_TIE_DB),
                "as good, and no larger",
            )
    if set(names) == set(CASES):
        plain = [each for each in contests if each.goal == _NO_FLAGS and CASES[each.case].counts]
        leads = sum(each.fits and each.lead_db >= _CLEARLY_BETTER_DB for each in plain)
        count = verdict(f"{leads} of {len(plain)} lead by {_CLEARLY_BETTER_DB:.0f} dB", leads >= 2)
        row(", ".join(each.case for each in plain), _NO_FLAGS, "", "", "", count, "at least 2")
    if lowered := [each for each in contests if CASES[each.case].lowers]:
        heading("case", "goal", "hand edit on XNNPACK", "`fix` on XNNPACK", "result", "target")
        for each in lowered:
            _compare_lowered(each)
