"""Proposals written out as edits, and kept while the files that they were written for stay as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qdqlint.fixes import lowering, spelling
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.proposals import Proposal
from qdqlint.fixes.verdict import Verdict, change, judge
from qdqlint.fixes.workspace import NotEditableError, Workspace
from qdqlint.report import Failure, Layer, Location, Report
from qdqlint.rules.wording import size
from qdqlint.session.view import View
from qdqlint.source.edits import FileEdit
from qdqlint.source.text import Source


@dataclass(frozen=True, slots=True)
class Draft:
    plan: Plan
    action: str
    estimate: str
    read: dict[str, Source | None]
    edits: Sequence[FileEdit] = ()
    obstacle: NotEditableError | None = None


class Drafts:
    """For the views of one judgement."""

    def __init__(self) -> None:
        self._proposals: dict[tuple[int, str], list[Proposal]] = {}
        # By the identity of a proposal or its plan, which `_proposals` keeps alive. Layers share some.
        self._drafts: dict[int, Draft] = {}
        self._verdicts: dict[int, tuple[Report, Verdict]] = {}
        self.refusals: dict[str, Failure] = {}
        """By action, why the last trial said nothing. The session does not keep every such trial."""

    def for_layer(self, run: int, layer: Layer, view: View) -> Iterator[Draft]:
        if (run, layer.fqn) not in self._proposals:
            self._proposals[run, layer.fqn] = view.diagnosis.proposers[run].for_layer(layer)
        for proposal in self._proposals[run, layer.fqn]:
            draft = self._drafts.get(id(proposal))
            if not draft or any(view.source(path) is not source for path, source in draft.read.items()):
                draft = self._drafts[id(proposal)] = _drafted(proposal, view)
            yield draft

    def verdict(self, plan: Plan, baseline: Report, trial: Report) -> Verdict:
        if not (plan.layers or plan.everywhere):
            return judge(plan, baseline, trial)
        known = self._verdicts.get(id(plan))
        if not known or known[0] is not trial:
            known = self._verdicts[id(plan)] = trial, judge(plan, baseline, trial)
        return known[1]


def _drafted(proposal: Proposal, view: View) -> Draft:
    report, plan = view.report, proposal.plan
    run = report.conversions[plan.run]
    action = plan.title(run) + f" in {run.name}" * (len(report.conversions) > 1)
    effect = change(run.output.sqnr_db, proposal.estimate_db(run), about=True)
    estimate = ", ".join([effect, size(proposal.added_bytes, signed=True), *lowering.risks(plan, report)])
    read: dict[str, Source | None] = {}

    def source(path: str) -> Source | None:
        return read.setdefault(path, view.source(path))

    def move(location: Location) -> Location | None:
        source(location.path)
        return view.move(location)

    try:
        edits = spelling.spell(plan, report, Workspace(source, move), view.diagnosis.settings.candidates)
    except NotEditableError as error:
        return Draft(plan, action, estimate, read, obstacle=error.with_traceback(None))
    return Draft(plan, action, estimate, read, edits)
