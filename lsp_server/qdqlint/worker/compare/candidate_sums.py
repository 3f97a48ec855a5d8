"""The errors of one layer's candidates, and the figures that follow from them."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

from qdqlint.report import Candidate, Layer, Output
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.losses import Losses
from qdqlint.report.output import Loss
from qdqlint.worker.compare.ladders import Metric
from qdqlint.worker.compare.statistics import ErrorSums

_SMALL = 0.03
_CLEARLY_WORSE = 1.1


class Part(Enum):
    """The errors of a layer as the script quantizes it."""

    ALL = "all"
    CHARGED = "all but that of the inputs which other layers are charged with"
    WEIGHT = "the weight's"
    ACTIVATIONS = "what is charged beside the weight's"


@dataclasses.dataclass
class CandidateSums:
    """One error, at its layer's output and at the model's."""

    local: ErrorSums = dataclasses.field(default_factory=ErrorSums)
    impact: dict[Loss, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """As the probes estimate it."""
    loss: float = 0.0
    losses: int = 0

    def merge(self, other: CandidateSums) -> None:
        self.local.merge(other.local)
        for loss, impact in other.impact.items():
            self.impact[loss] += impact
        self.loss += other.loss
        self.losses += other.losses


class LayerErrors(defaultdict[str | Part, CandidateSums]):
    """Those of one layer over some batches, by the candidate's key."""

    def __init__(self, factory: type[CandidateSums] = CandidateSums) -> None:
        super().__init__(factory)

    @staticmethod
    def merged(parts: Iterable[LayerErrors]) -> LayerErrors:
        whole = LayerErrors()
        for part in parts:
            for key, sums in part.items():
                whole[key].merge(sums)
        return whole

    def ratio(self, candidate: Candidate, loss: Loss, saturates: bool) -> float | None:
        """The layer's loss with a candidate that has run as a shadow, over its loss now."""
        if candidate.key not in self:
            return None
        now, then = self[Part.ALL], self[candidate.key]
        keeps_inputs = not candidate.changes_activations and Part.CHARGED in self
        impact = self[Part.CHARGED if keeps_inputs else Part.ALL].impact[loss]
        # Saturation, or clipping that takes most of the signal, is no small error, as a gradient assumes.
        is_small = then.local.noise <= max(now.local.noise, _SMALL * then.local.signal)
        is_linear = impact > 0 and is_small and not saturates
        before, after = (impact, then.impact[loss]) if is_linear else (now.local.noise, then.local.noise)
        return after / before if before > 0 and math.isfinite(after) else None

    def scaled(self, weight_ratios: Mapping[Metric, float], metric: Metric) -> float:
        """The same ratio for a format, which changes only the weight's part of the error."""
        if Part.WEIGHT not in self:
            return weight_ratios[metric]
        weight, others = self[Part.WEIGHT], self[Part.ACTIVATIONS]
        own, whole = weight.local.noise, max(self[Part.ALL].local.noise, weight.local.noise)
        if metric != "local" and weight.impact[metric] > 0:
            own, whole = weight.impact[metric], weight.impact[metric] + others.impact[metric]
        return 1 + own / whole * (weight_ratios[metric] - 1) if 0 < whole < math.inf else 1.0


@dataclasses.dataclass(frozen=True)
class Figures:
    """Fills in the candidates of one layer. `planned` are the errors on the batches that plans go by."""

    layer: Layer
    output: Output
    squared_share: float | None
    errors: LayerErrors
    planned: LayerErrors

    def of_shadow(self, candidate: Candidate) -> Candidate:
        then = self.errors[candidate.key]
        return dataclasses.replace(
            self._with_estimates(candidate, self._losses(self.errors, candidate)),
            local_sqnr_db=sqnr_db(then.local.signal, then.local.noise),
            ratios=self._losses(self.planned, candidate),
            loss=then.loss / then.losses if then.losses else None,
        )

    def of_formats(
        self, formats: Sequence[Candidate], weight_ratios: Sequence[Mapping[Metric, float]]
    ) -> list[Candidate]:
        """A weight that is rounded better than min-max does it is in none of the formats."""
        now, found = self.layer.weight_qparams, []
        for each, ratios in zip(formats, weight_ratios, strict=True):
            assert each.weight
            looks_present = now and (now.label, now.quant_max, now.symmetric) == (
                (each.weight.label, each.weight.quant_max, each.weight.symmetric)
            )
            if not (looks_present and ratios["local"] > _CLEARLY_WORSE):
                found.append(self.of_format(each, ratios))
        return found

    def of_format(self, candidate: Candidate, weight_ratios: Mapping[Metric, float]) -> Candidate:
        def scaled(metric: Metric) -> float:
            return self.planned.scaled(weight_ratios, metric)

        ratios = Losses(scaled("squared-error"), scaled("kl") if self.output.loss == "kl" else None)
        noise = noise_ratio(self.layer.local_sqnr_db or 0.0) * scaled("local")
        return dataclasses.replace(
            candidate, local_sqnr_db=sqnr_db(1, noise), local_is_exact=False, ratios=ratios
        )

    def like(self, candidate: Candidate, twin: Candidate) -> Candidate:
        """A candidate that has not run, with the figures of the format that is the same config."""
        named = dataclasses.replace(twin, key=candidate.key, name=candidate.name)
        return self._with_estimates(named, twin.ratios)

    def of_float(self, candidate: Candidate) -> Candidate:
        none = Losses(0.0, 0.0 if self.output.loss == "kl" else None)
        exact = dataclasses.replace(candidate, local_sqnr_db=sqnr_db(1, 0), ratios=none)
        return self._with_estimates(exact, none)

    def _losses(self, errors: LayerErrors, candidate: Candidate) -> Losses:
        saturates = self.layer.unsaturated_sqnr_db is not None
        kl = errors.ratio(candidate, "kl", saturates) if self.output.loss == "kl" else None
        return Losses(errors.ratio(candidate, "squared-error", saturates), kl)

    def _with_estimates(self, candidate: Candidate, ratios: Losses) -> Candidate:
        def estimate(whole: float | None, share: float | None, ratio: float | None) -> float | None:
            """The layer's share of the loss changes by the ratio."""
            if whole is None or share is None or ratio is None:
                return None
            return whole * max(1 - share * (1 - ratio), 1e-6)

        noise = None if self.output.sqnr_db is None else noise_ratio(self.output.sqnr_db)
        noise = estimate(noise, self.squared_share, ratios.squared_error)
        return dataclasses.replace(
            candidate,
            output_sqnr_db=None if noise is None else sqnr_db(1, noise),
            output_kl=estimate(self.output.kl_divergence, self.layer.impact, ratios.kl),
        )
