"""Made-up reports, and their pages."""

import json
import re
import struct

from qdqlint.page.render import render
from qdqlint.page.subject import Subject
from qdqlint.report import Candidate, Conversion, Error, Evidence, Layer, Location, Output, QParams, Report
from qdqlint.report.conversion import Inputs
from qdqlint.report.distribution import Distribution
from qdqlint.report.messages import MeasureSettings, RunMetadata
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.record import Conditions, Record
from qdqlint.settings import Settings
from qdqlint.source.text import parsed

SCRIPT = "/project/quantize.py"
TEXT = "stem = Conv()\nexpand = Conv()\nhead = Linear()\nconvert(model)\n"
INT8 = QParams("int8", quant_min=-128, quant_max=127, scale=0.05, zero_point=0)
WEIGHT = Evidence(
    "weight",
    INT8,
    local_share=0.9,
    low=-4.0,
    high=8.0,
    channel_ratio=60.0,
    largest_channel=1,
    channels=3,
    distribution=Distribution.of([1, 500, 0, 2], [(-0.1, 0.1), (-4.0, 8.0), (-0.2, 0.1)]),
)
OUTPUT = Evidence("output", QParams("int8", dynamic=True), local_share=0.1, high=float("inf"))


def layer(name, local_db, impact, line=1, op="conv2d", **fields):
    return Layer(
        name,
        op,
        True,
        definition=Location(SCRIPT, line),
        weight_qparams=INT8,
        weight_bytes=2048,
        local=Error(local_db),
        propagated=Error(local_db - 3),
        impact=impact,
        **fields,
    )


def run(layers, model="Net", **fields):
    output, inputs = Output(Error(16.1)), Inputs("script", 4)
    return Conversion("pt2e", Location(SCRIPT, 4), 1, model, output, tuple(layers), inputs=inputs, **fields)


LAYERS = (
    layer("stem", 40.0, 0.02),
    layer(
        "blocks.10.expand",
        15.9,
        0.9,
        line=2,
        evidence=(OUTPUT, WEIGHT),
        candidates=(Candidate("per-channel", "int8 per-channel", 39.0, 31.2, weight_bytes=3072),),
    ),
    Layer("blocks.2.norm", "layer_norm", False),
    layer("head", 33.0, 0.08, line=3, op="linear"),
)


def transformer(blocks=12):
    """Its error grows with the block's number, and most of it is in `mlp.down_proj`."""
    weights = {"self_attn.q_proj": 1, "self_attn.o_proj": 1, "mlp.down_proj": 8}
    total = sum(weights.values()) * sum(range(1, blocks + 1))
    return [
        layer(
            f"model.layers.{block}.{name}", 45.0 - block - weight, weight * (block + 1) / total, op="linear"
        )
        for block in range(blocks)
        for name, weight in weights.items()
    ]


def view_of(report, text=TEXT, outlines=()):
    return DiagnosisView(Diagnosis(report, Settings(), outlines), lambda path: parsed(text))


def subject(*runs, failure=None, stale=None, text=TEXT, searches=(), lowerings=(), **fields):
    report = Report(SCRIPT, runs, failure, {SCRIPT: TEXT}, lowerings)
    conditions = Conditions("python", "", "/project", "", MeasureSettings())
    record = Record(report, RunMetadata(), conditions, 1000.0, searches=searches)
    return Subject(view := view_of(report, text), record, stale, view, **fields)


def html(*runs, **fields):
    return render(subject(*runs, **fields))


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*)</script>', page)[1])


def unpacked(data):
    return list(struct.unpack(f"<{len(data) // 2}h", data))
