"""What the worker measured, as plain data. This package imports nothing else of ours."""

from qdqlint.report.figures import Error, QParams
from qdqlint.report.layer import Candidate, Evidence, Layer, WipedSlices
from qdqlint.report.location import Location
from qdqlint.report.lowering import Lowering
from qdqlint.report.run import (
    Calibration,
    ConfigSource,
    Failure,
    Inputs,
    Module,
    Output,
    Override,
    Report,
    Run,
)

__all__ = [
    "Calibration",
    "Candidate",
    "ConfigSource",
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
    "Run",
    "WipedSlices",
]
