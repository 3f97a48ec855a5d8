"""What the worker measured, as plain data. This package imports nothing else of ours."""

from qdqlint.report.calibration import Calibration
from qdqlint.report.candidate import Candidate
from qdqlint.report.conversion import (
    ConfigSource,
    Conversion,
    Failure,
    Inputs,
    Module,
    Override,
    Report,
)
from qdqlint.report.figures import Error, QParams
from qdqlint.report.layer import Evidence, Layer
from qdqlint.report.location import Location
from qdqlint.report.lowering import Lowering
from qdqlint.report.output import Output, WipedSlices

Run = Conversion
"""Its name in 0.1.0."""

__all__ = [
    "Calibration",
    "Candidate",
    "ConfigSource",
    "Conversion",
    "Error",
    "Evidence",
    "Failure",
    "Inputs",
    "Layer",
    "Location",
    "Lowering",
    "Module",
    "Output",
    "Override",
    "QParams",
    "Report",
    "WipedSlices",
]
