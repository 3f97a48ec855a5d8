"""The fixes of one conversion that a user can choose from, each with an id by which it is asked for later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qdqlint.report import Conversion
from qdqlint.report.stamps import digest
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.offer import Offer
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.fixing.planning import plan_curves
from qdqlint.session.record import Record
from qdqlint.session.session import Session
from qdqlint.source.edits import FileEdit

_MOST_DIAGNOSTICS = 3


@dataclass(frozen=True)
class Choice:
    """An offer as a point of size against quality. Its figures are estimates until it `is_measured`."""

    id: str
    offer: Offer
    packed_bytes: int
    sqnr_db: float | None
    kl_divergence: float | None
    obstacle: str | None
    """Why it cannot be applied."""
    fix_arguments: tuple[str, ...] | None
    """With which `qdqlint fix` writes it, or one of its size that measures better. None if it has none."""
    is_best: bool

    @property
    def title(self) -> str:
        return self.offer.action

    @property
    def effect(self) -> str | None:
        return self.offer.measured.text if self.offer.measured else self.offer.estimate

    @property
    def is_measured(self) -> bool:
        return self.offer.measured is not None

    @property
    def is_on_curve(self) -> bool:
        """The others mend a mistake, and have no estimate."""
        return self.offer.expected is not None

    @property
    def edits(self) -> Sequence[FileEdit]:
        return self.offer.edits


def choices_for(session: Session, view: DiagnosisView, offers: Offers, index: int) -> list[Choice]:
    """By size. It runs nothing, and there are none while the text differs from the one that ran."""
    if not (offers.is_current and (record := session.record)):
        return []
    conversion = view.report.conversions[index]
    advised = list(_advised(view, offers, index))
    best = next((each for each in advised if each.edits), advised[0] if advised else None)
    curve = map(offers.for_estimate, plan_curves(view.diagnosis).get(index, ()))
    distinct: dict[str, Offer] = {}
    for offer in (*advised, *(each for each in curve if each.edits)):
        distinct.setdefault(id_of(offer, record), offer)
    same_size, has_repairs = offers.for_model(index).best, offers.with_repairs(index) is not None

    def choice(name: str, offer: Offer) -> Choice:
        packed_bytes, sqnr_db, divergence = _figures(offer, conversion)
        arguments: tuple[str, ...] | None = None
        if offer.expected and offer.edits:
            is_same_size = same_size and _without_repairs(offer) == same_size.fix
            arguments = () if is_same_size else ("--max-size", str(packed_bytes))
            arguments += ("--no-repairs",) * (has_repairs and not offer.has_repairs)
        obstacle = objection_to(offer, conversion)
        return Choice(name, offer, packed_bytes, sqnr_db, divergence, obstacle, arguments, offer is best)

    return sorted((choice(*each) for each in distinct.items()), key=lambda each: each.packed_bytes)


def id_of(offer: Offer, record: Record) -> str:
    """Other results give another id, since the same fix would then be another edit."""
    fix = offer.fix
    if isinstance(fix, SetConfig):
        fix = replace(fix, layers=dict(sorted(fix.layers.items())))
    return digest(repr((record.created_at, fix)))


def objection_to(offer: Offer, conversion: Conversion) -> str | None:
    """Whoever chooses a smaller model does not expect it to be a better one."""
    if offer.obstacle:
        return str(offer.obstacle)
    if not (effect := offer.measured):
        return None
    shrinks = effect.weight_bytes is not None and effect.weight_bytes < conversion.weight_bytes
    was_meant_to = offer.expected is not None and offer.expected.added_bytes < 0 and not offer.has_repairs
    return None if effect.only_lacks_gain and shrinks and was_meant_to else effect.objection


def _advised(view: DiagnosisView, offers: Offers, index: int) -> Iterator[Offer]:
    """Best first: a mistake is mended before the config is changed."""
    own = [x for x in view.diagnostics if x.shows_fixes and x.findings[0].conversion_index == index]
    mistakes = [each for each in own if each.findings[0].fix][:_MOST_DIAGNOSTICS]
    serious = [each for each in mistakes if each.severity in ("error", "warning")]
    for diagnostic in serious:
        yield from offers.for_diagnostic(diagnostic)
    model = offers.for_model(index)
    yield from model.all
    for diagnostic in own[:_MOST_DIAGNOSTICS]:
        yield from offers.for_diagnostic(diagnostic)[:1]
    yield from filter(None, [offers.with_repairs(index)])


def _without_repairs(offer: Offer) -> SetConfig | None:
    return replace(offer.fix, repairs=()) if isinstance(offer.fix, SetConfig) else None


def _figures(offer: Offer, conversion: Conversion) -> tuple[int, float | None, float | None]:
    present_bytes, divergence = conversion.weight_bytes, conversion.output.kl_divergence
    if (effect := offer.measured) and effect.weight_bytes is not None:
        return effect.weight_bytes, effect.sqnr_db, effect.kl_divergence
    if not (expected := offer.expected):
        return present_bytes, None, None
    if conversion.output.loss == "kl" and divergence is not None:
        return present_bytes + expected.added_bytes, None, divergence * expected.remaining
    return present_bytes + expected.added_bytes, expected.sqnr_db(conversion), None
