"""Completes the conversions of a model that is quantized in several steps, each of which saw only its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from qdqlint.report.candidate import Candidate
from qdqlint.report.conversion import Conversion
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.layer import Layer
from qdqlint.report.losses import Losses
from qdqlint.report.lowering import Lowering
from qdqlint.report.module_names import joined
from qdqlint.report.output import Loss, Output
from qdqlint.report.sample import Sample

_TOGETHER = "The model is also quantized by {}. The output and the size are those of all steps together."
_NOT_FLOAT = "Its float stage is the model that the last step was given, which earlier steps had quantized."


@dataclass(frozen=True)
class Link:
    """Another conversion of the same model, or of its module of the name `part`."""

    conversion: Conversion
    part: str = ""


def with_earlier(last: Conversion, earlier: Sequence[Link]) -> Conversion:
    """`last` has its output compared with the float model from before all of them."""
    samples = _unseen_by_all(last.samples, [each.conversion for each in earlier])
    return _with_layers_of(replace(last, samples=samples), earlier)


def with_later(first: Conversion, last: Conversion, others: Sequence[Link]) -> Conversion:
    """For a model that only served as a step to `last`, whose figures and size then count for it too."""
    output = replace(last.output, wiped=first.output.wiped)
    samples = _unseen_by_all(last.samples, [first, *(each.conversion for each in others)])
    whole = replace(first, output=output, samples=samples, inventory=last.inventory, continued_in=last.name)
    return _with_layers_of(whole, [Link(last), *others])


def _unseen_by_all(samples: Sequence[Sample], others: Sequence[Conversion]) -> tuple[Sample, ...]:
    """A sample is held back only if no step's plan is chosen on it."""
    theirs = [sample for each in others for sample in each.samples]
    seen = {each.place for each in theirs if not each.is_held_back}
    fitted = {each.place for each in theirs if each.is_fitted}
    return tuple(
        replace(
            x, is_held_back=x.is_held_back and x.place not in seen, is_fitted=x.is_fitted or x.place in fitted
        )
        for x in samples
    )


def _with_layers_of(conversion: Conversion, links: Sequence[Link]) -> Conversion:
    own_names = {layer.fqn for layer in conversion.layers if layer.quantized}
    found = (
        _as_foreign(x, link, conversion)
        for link in reversed(links)
        for x in link.conversion.layers
        if x.quantized
    )
    foreign = {layer.fqn: layer for layer in found if layer.fqn not in own_names}
    own = [layer for layer in conversion.layers if layer.fqn not in foreign]
    shares = _Shares(own, list(foreign.values()), conversion.output)
    layers = {x.fqn: shares.of_own(x) for x in conversion.layers}
    layers |= {name: shares.of_foreign(layer) for name, layer in foreign.items()}
    note = _TOGETHER.format(" and ".join(link.conversion.name for link in links))
    # Cross terms give a plan's loss as a part of this step's alone.
    return replace(
        conversion, layers=tuple(layers.values()), cross_terms=None, notes=(*conversion.notes, note)
    )


def _as_foreign(layer: Layer, link: Link, into: Conversion) -> Layer:
    """Its format, size and loss. Its findings and its candidates belong to its own conversion."""
    return Layer(
        joined(link.part, layer.fqn),
        layer.op,
        quantized=True,
        module=joined(link.part, layer.module),
        functional=layer.functional,
        definition=layer.definition,
        library_definition=layer.library_definition,
        input_qparams=layer.input_qparams,
        weight_qparams=layer.weight_qparams,
        output_qparams=layer.output_qparams,
        weight_bytes=layer.weight_bytes,
        weight_count=layer.weight_count,
        macs=layer.macs * into.inputs.batches // max(link.conversion.inputs.batches, 1),
        alone_sqnr_db=None if link.part else layer.alone_sqnr_db,
        alone_kl=None if link.part else layer.alone_kl,
        alone_is_exact=layer.alone_is_exact,
        quantized_in=link.conversion.name,
    )


class _Shares:
    """Divides the loss at the output between a conversion's own layers and those of the others."""

    def __init__(self, own: Sequence[Layer], foreign: Sequence[Layer], output: Output) -> None:
        self._output = output
        self._own = {loss: _summed(own, loss) for loss in get_args(Loss)}
        self._planned = {loss: sum(x.planning_losses.of(loss) or 0.0 for x in own) for loss in get_args(Loss)}
        self._whole = {loss: _summed([*own, *foreign], loss) for loss in get_args(Loss)}
        self._unmeasured = dict.fromkeys(get_args(Loss), 0.0)
        """The loss of each layer that has no figure: an equal part of what the others leave unexplained."""
        if count := sum(layer.alone_sqnr_db is None for layer in foreign):
            for loss, explained in self._whole.items():
                self._whole[loss] = max(explained, _at_the_output(output, loss))
                self._unmeasured[loss] = (self._whole[loss] - explained) / count

    def of_own(self, layer: Layer) -> Layer:
        impact = layer.impact and layer.impact * self._own_share(self._output.loss)
        return replace(layer, impact=impact, candidates=tuple(map(self._with_floor, layer.candidates)))

    def of_foreign(self, layer: Layer) -> Layer:
        def planned(loss: Loss) -> float | None:
            alone, own = layer.alone_loss(loss) or self._unmeasured[loss], self._own[loss]
            return self._planned[loss] * alone / own if own else None

        alone, whole = layer.alone_loss(self._output.loss), self._whole[self._output.loss]
        impact = alone / whole if alone is not None and 0 < whole < math.inf else None
        return replace(layer, impact=impact, planning_losses=Losses(*map(planned, get_args(Loss))))

    def _own_share(self, loss: Loss) -> float:
        return self._own[loss] / self._whole[loss] if 0 < self._whole[loss] < math.inf else 1.0

    def _with_floor(self, candidate: Candidate) -> Candidate:
        """No candidate removes the loss of the other steps."""

        def floor(loss: Loss) -> float:
            return _at_the_output(self._output, loss) * (1 - self._own_share(loss))

        alone_db, kl = candidate.output_sqnr_db, candidate.output_kl
        return replace(
            candidate,
            output_sqnr_db=alone_db and sqnr_db(1, noise_ratio(alone_db) + floor("squared-error")),
            output_kl=None if kl is None else kl + floor("kl"),
        )


def _summed(layers: Sequence[Layer], loss: Loss) -> float:
    return sum(layer.alone_loss(loss) or 0.0 for layer in layers)


def _at_the_output(output: Output, loss: Loss) -> float:
    if loss == "kl":
        return output.kl_divergence or 0.0
    return 0.0 if output.sqnr_db is None else noise_ratio(output.sqnr_db)


def with_its_reference(lowering: Lowering, conversions: Sequence[Conversion]) -> Lowering:
    """Its stages start from what its conversion was given."""
    layers = () if lowering.run is None else conversions[lowering.run].layers
    return replace(lowering, notes=(*lowering.notes, *[_NOT_FLOAT] * any(x.quantized_in for x in layers)))
