"""`textDocument/hover`: the figures of the layers that a line builds or calls."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence

from lsprotocol import types

from qdqlint.fixes.proposals import ranked_candidates
from qdqlint.report import Layer, QParams, Run
from qdqlint.report.layer import FLOAT
from qdqlint.rules.summary import describe_inputs, precision
from qdqlint.rules.wording import age, decibels, number, percent, size
from qdqlint.server.documents import path_of
from qdqlint.server.markdown import code_block, escaped, table
from qdqlint.server.scripts import Script
from qdqlint.server.server import Server

_MOST_ROWS = 10


def register(server: Server) -> None:
    server.feature(types.TEXT_DOCUMENT_HOVER)(hover)


def hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    path, line = path_of(params.text_document.uri), params.position.line + 1
    if not path:
        return None
    sections = ["\n\n".join(_blocks(script, path, line)) for script in ls.scripts.using(path)]
    if not (text := "\n\n---\n\n".join(filter(None, sections))):
        return None
    source = ls.documents.source(path)
    span = ls.documents.range(source, source.line_span(line)) if source else None
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), span)


def _blocks(script: Script, path: str, line: int) -> Iterator[str]:
    layers, record = script.view.layers_on(path, line), script.session.record
    if not layers or not record:
        return
    runs = record.report.runs
    index, worst = layers[0]
    yield _figures(layers, runs)
    if len(layers) > _MOST_ROWS:
        yield f"and {len(layers) - _MOST_ROWS} more layers with less impact"
    yield from _details(worst)
    is_flagged = any(each.layer == worst.fqn for each in script.view.judgement.findings)
    for offer in script.offers.for_layer(index, worst)[:1] if is_flagged else ():
        if offer.obstacle:
            yield escaped(f"{offer.title}: this has to be done by hand, since {offer.obstacle}.")
            yield code_block(offer.obstacle.snippet)
    state = f"**Stale: {escaped(script.staleness)}.** " if script.staleness else ""
    origin = f"{os.path.basename(script.path)}, {age(time.time() - record.created_at)}"
    yield f"{state}*{escaped(f'{origin}; {describe_inputs(runs[index].inputs)}')}*"


def _figures(layers: Sequence[tuple[int, Layer]], runs: Sequence[Run]) -> str:
    rows = [
        (
            escaped(layer.fqn + f" ({runs[index].name})" * (len(runs) > 1)),
            escaped(precision(layer)),
            *map(decibels, (layer.local_sqnr_db, layer.propagated_sqnr_db, layer.weight_sqnr_db)),
            escaped(percent(layer.impact)),
        )
        for index, layer in layers[:_MOST_ROWS]
    ]
    return table(("layer", "precision", "local SQNR", "propagated", "weight", "impact"), rows, text_columns=2)


def _details(layer: Layer) -> Iterator[str]:
    yield f"**{escaped(layer.fqn)}** · {escaped(' + '.join((layer.op, *layer.fused)))}"
    tensors = [("input", each) for each in layer.input_qparams]
    tensors += [
        (role, each)
        for role, each in (("weight", layer.weight_qparams), ("output", layer.output_qparams))
        if each
    ]
    if tensors:
        rows = [(role, escaped(each.label), _scale(each), _zero_point(each)) for role, each in tensors]
        yield table(("tensor", "dtype", "scale", "zero point"), rows, text_columns=2)
    if layer.candidates:
        yield _candidates(layer)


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
