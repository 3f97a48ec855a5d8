"""Looks for the causes of damage that the figures of single layers do not show."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from qdqlint.report import Conversion
from qdqlint.worker.analysis.calibration_mismatch import find_mismatch
from qdqlint.worker.analysis.layer_causes import with_layer_causes
from qdqlint.worker.analysis.non_finite import with_non_finite
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch

T = TypeVar("T")


def with_evidence(
    conversion: Conversion, captured: CapturedConversion, batches: Sequence[Batch], ranks: RankGroup
) -> Conversion:
    """Called once, on all ranks together. `batches` are those that this rank has compared.

    Each search runs the models only if the figures so far give it a reason.
    """
    calibration, layers, mismatch = conversion.calibration, None, None
    if batches and not (calibration and calibration.fault):
        layers = with_non_finite(conversion, captured.models, batches)
        layers = layers or with_layer_causes(conversion, captured.models, batches)
        if calibration and calibration.observers:
            mismatch = find_mismatch(captured, batches)
    layers, mismatch = _of_first_rank(layers, ranks), _of_first_rank(mismatch, ranks)
    calibration = calibration and dataclasses.replace(calibration, mismatch=mismatch)
    return dataclasses.replace(conversion, layers=layers or conversion.layers, calibration=calibration)


def _of_first_rank(found: T | None, ranks: RankGroup) -> T | None:
    """What the first rank that found anything has found."""
    return next(filter(None, ranks.gather(found)), None)
