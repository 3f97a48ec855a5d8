"""What the worker measured, as plain data. This package imports nothing else of ours."""

from qdqlint.report.conversion import (
    Calibration,
    ConfigSource,
    Conversion,
    Failure,
    Inputs,
    Module,
    Output,
    Override,
    Report,
)
from qdqlint.report.figures import Error, QParams
from qdqlint.report.layer import Candidate, Evidence, Layer, WipedSlices
from qdqlint.report.location import Location
from qdqlint.report.lowering import Lowering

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
