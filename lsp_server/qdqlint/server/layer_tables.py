"""The Markdown tables of a hover."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qdqlint.fixes.estimates import ranked_candidates
from qdqlint.report import Conversion, Layer, QParams
from qdqlint.report.layer import FLOAT
from qdqlint.rules.summary import FIGURES_HEADER, figures_of
from qdqlint.rules.wording import decibels, number, size
from qdqlint.server.markdown import escaped, table

_MOST_ROWS = 8


def figures(layers: Sequence[tuple[int, Layer]], conversions: Sequence[Conversion]) -> str:
    rows = []
    for index, layer in layers[:_MOST_ROWS]:
        name = layer.fqn + f" ({conversions[index].name})" * (len(conversions) > 1)
        rows.append([escaped(cell) for cell in (name, *figures_of(layer))])
    rest = f"\n\nand {len(layers) - _MOST_ROWS:,} more with less impact" * (len(layers) > _MOST_ROWS)
    return table(FIGURES_HEADER, rows, text_columns=2) + rest


def details(layer: Layer) -> Iterator[str]:
    yield f"**{escaped(layer.fqn)}** · {escaped(' + '.join((layer.op, *layer.fused)))}"
    if layer.candidates:
        yield _candidates(layer)
    tensors = [("input", each) for each in layer.input_qparams]
    others = [("weight", layer.weight_qparams), ("output", layer.output_qparams)]
    tensors += [(role, each) for role, each in others if each]
    if tensors:
        rows = [(role, escaped(each.label), _scale(each), _zero_point(each)) for role, each in tensors]
        yield table(("tensor", "dtype", "scale", "zero point"), rows, text_columns=2)


def _scale(qparams: QParams) -> str:
    if qparams.scale is None:
        return "at run time" if qparams.dynamic else "–"
    bounds = dict.fromkeys(number(each) for each in (qparams.scale_min, qparams.scale) if each is not None)
    return " … ".join(bounds)


def _zero_point(qparams: QParams) -> str:
    return "–" if qparams.zero_point is None else str(qparams.zero_point)


def _candidates(layer: Layer) -> str:
    ranked = ranked_candidates(layer)
    best = next((each for each in ranked if each.key != FLOAT), None)
    has_loss = any(each.loss is not None for each in ranked)
    rows = [
        (
            f"**{escaped(each.name)}** ★ best" if each is best else escaped(each.name),
            "exact" if each.key == FLOAT else decibels(each.local_sqnr_db),
            decibels(each.output_sqnr_db),
            size(each.weight_bytes - layer.weight_bytes, signed=True),
            *[number(each.loss or 0.0)] * has_loss,
        )
        for each in ranked
    ]
    return table(("candidate", "local SQNR", "output (estimate)", "size", *["loss"] * has_loss), rows)
