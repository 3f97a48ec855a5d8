"""Made-up reports, and their pages."""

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


def html(*runs, failure=None, stale=None, text=TEXT, searches=(), lowerings=()):
    report = Report(SCRIPT, runs, failure, {SCRIPT: TEXT}, lowerings)
    conditions = Conditions("python", "", "/project", "", MeasureSettings())
    record = Record(report, RunMetadata(), conditions, 1000.0, searches=searches)
    view = DiagnosisView(Diagnosis(report, Settings()), lambda path: parsed(text))
    return render(Subject(view, record, stale, view))


def unpacked(data):
    return list(struct.unpack(f"<{len(data) // 2}h", data))
