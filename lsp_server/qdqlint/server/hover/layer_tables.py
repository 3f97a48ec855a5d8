"""The tables of a hover about layers, each with a note that explains its columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qdqlint.fixes.estimates import EstimatedEffect, ranked_candidates
from qdqlint.report import Candidate, Conversion, Layer, QParams
from qdqlint.report.figures import EXACT_DB
from qdqlint.report.layer import FLOAT
from qdqlint.report.output_state import state_of
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.summary import figures_header, figures_of, loss_name
from qdqlint.rules.wording import capitalized, decibels, listed, number, size
from qdqlint.server.markup import Block, Note, Paragraph, Table
from qdqlint.server.scripts import Script
from qdqlint.session.diagnostics.diagnosis import IndexedLayer

MOST_ROWS = 8
_SQNR_COLUMNS = (
    "SQNR is signal over noise: higher is better, and 6 dB is about one bit. Local: the layer alone, on the "
    "float model's inputs. Propagated: with the error of the layers before it. Weight: its weight alone."
)
_OTHERS = "Also changes: layers that would keep its tensors as they are, unless they changed with it."


def figures(layers: Sequence[IndexedLayer], conversions: Sequence[Conversion]) -> Iterator[Block]:
    shown = [(conversions[index], layer) for index, layer in layers[:MOST_ROWS]]
    rows = [(x.fqn + f" ({each.name})" * (len(conversions) > 1), *figures_of(x)) for each, x in shown]
    header = figures_header(conversion for conversion, _ in shown)
    yield Table(header, rows, text_columns=2)
    if len(layers) > MOST_ROWS:
        yield Paragraph(f"and {len(layers) - MOST_ROWS:,} more, which the report lists")
    loss = " or ".join(dict.fromkeys(loss_name(conversion) for conversion, _ in shown))
    yield Note(f"{_SQNR_COLUMNS} {capitalized(header[-1])}: its share of the model's {loss}.")


def details(script: Script, index: int, layer: Layer) -> Iterator[Block]:
    yield Paragraph(" + ".join((layer.op, *layer.fused)), layer.fqn, " · ")
    if layer.candidates:
        yield from _candidates(script, index, layer)
    tensors = [("input", each) for each in layer.input_qparams]
    others = [("weight", layer.weight_qparams), ("output", layer.output_qparams)]
    tensors += [(role, each) for role, each in others if each]
    if tensors:
        rows = [(role, each.label, _scale(each), _zero_point(each)) for role, each in tensors]
        yield Table(("tensor", "dtype", "scale", "zero point"), rows, text_columns=2)


def _scale(qparams: QParams) -> str:
    if qparams.scale is None:
        return "at run time" if qparams.dynamic else "–"
    bounds = dict.fromkeys(number(each) for each in (qparams.scale_min, qparams.scale) if each is not None)
    return " … ".join(bounds)


def _zero_point(qparams: QParams) -> str:
    return "–" if qparams.zero_point is None else str(qparams.zero_point)


def _candidates(script: Script, index: int, layer: Layer) -> Iterator[Block]:
    estimator, ranked = script.view.diagnosis.estimators[index], ranked_candidates(layer)
    swaps = [estimator.swap(layer, each) for each in ranked]
    best = _best(script, index, layer, ranked)
    conversion = script.view.report.conversions[index]
    pairs = list(zip(ranked, swaps, strict=True))
    local = "local SQNR" + " (estimate)" * (not all(each.local_is_exact for each in ranked))
    others = [_others(each, swap.fix, layer) for each, swap in pairs]
    # The estimates start from the whole output's error, of which a mistake's part is no layer's.
    has_estimates = state_of(conversion.output) == "measured" and not conversion.history.is_changed
    outputs = [_output_db(each, swap, conversion) for each, swap in pairs if has_estimates]
    columns: dict[str, Sequence[str | Paragraph]] = {
        "candidate": [Paragraph("★ best", each.name, " ") if each is best else each.name for each in ranked],
        "also changes": others,
        local: ["exact" if x.local_sqnr_db >= EXACT_DB else decibels(x.local_sqnr_db) for x in ranked],
        "output (estimate)": [decibels(each) for each in outputs] * any(outputs),
        "KL (estimate)": ["" if each.output_kl is None else number(each.output_kl) for each in ranked],
        "size": [size(each.added_bytes, signed=True) for each in swaps],
        "loss": ["" if each.loss is None else number(each.loss) for each in ranked],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    yield Table(list(columns), list(zip(*columns.values(), strict=True)), text_columns=1 + any(others))
    output = f"Output: the model's SQNR with it, against {decibels(conversion.output.sqnr_db)} now."
    legend = ["Each is another config for this layer.", *[output] * any(outputs), *[_OTHERS] * any(others)]
    yield Note(" ".join(legend))


def _output_db(candidate: Candidate, swap: EstimatedEffect, conversion: Conversion) -> float | None:
    """The swap counts the other layers that change, but a language model's gain is a part of its KL."""
    if candidate.output_sqnr_db is None or conversion.output.loss == "kl":
        return candidate.output_sqnr_db
    return swap.sqnr_db(conversion)


def _others(candidate: Candidate, fix: SetConfig, layer: Layer) -> str:
    if candidate.is_global:
        return "all layers"
    names = [name + " (to float)" * (FLOAT in keys) for name, keys in fix.layers.items() if name != layer.fqn]
    return listed(names, 2)


def _best(script: Script, index: int, layer: Layer, ranked: Sequence[Candidate]) -> Candidate | None:
    """Only one that is a quick fix, gains something, and was not refuted by its trial."""
    if not script.view.problem_of_layer(index, layer):
        return None
    fixes = (each.fix for each in script.offers.for_layer(index, layer) if not each.is_minor)
    offered = [each.layers.get(layer.fqn) for each in fixes if isinstance(each, SetConfig)]
    return next((each for each in ranked if (each.key,) in offered), None)
