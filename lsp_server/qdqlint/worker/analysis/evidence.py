"""Looks for the causes of damage that the figures of single layers do not show."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from qdqlint.report import Conversion
from qdqlint.report.precision_noise import PrecisionNoise
from qdqlint.worker.analysis.calibration_mismatch import find_mismatch
from qdqlint.worker.analysis.layer_causes import with_layer_causes
from qdqlint.worker.analysis.non_finite import with_non_finite
from qdqlint.worker.analysis.precision_noise import precision_noise
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch

T = TypeVar("T")
_MATTERS_DB = 10.0


def with_evidence(
    conversion: Conversion, captured: CapturedConversion, batches: Sequence[Batch], ranks: RankGroup
) -> Conversion:
    """Called once, on all ranks together. `batches` are those that this rank has compared.

    Each search runs the models only if the figures so far give it a reason.
    """
    calibration, layers, mismatch, noise = conversion.calibration, None, None, None
    if batches and not (calibration and calibration.fault):
        layers = with_non_finite(conversion, captured.models, batches)
        layers = layers or with_layer_causes(conversion, captured.models, batches)
        if calibration and calibration.observers:
            mismatch = find_mismatch(captured, batches)
        noise = precision_noise(captured, batches[0])
    layers, mismatch = _of_first_rank(layers, ranks), _of_first_rank(mismatch, ranks)
    calibration = calibration and dataclasses.replace(calibration, mismatch=mismatch)
    found = dataclasses.replace(conversion, layers=layers or conversion.layers, calibration=calibration)
    return _with_noise(found, noise) if (noise := _of_first_rank(noise, ranks)) else found


def _with_noise(conversion: Conversion, noise: PrecisionNoise) -> Conversion:
    output = conversion.output
    matters = (
        output.quality_db is not None and output.quality_db > noise.quality_db(output.loss) - _MATTERS_DB
    )
    notes = (*conversion.notes, *[noise.explanation(output.loss)] * matters)
    return dataclasses.replace(conversion, precision_noise=noise, notes=notes)


def _of_first_rank(found: T | None, ranks: RankGroup) -> T | None:
    """What the first rank that found anything has found."""
    return next(filter(None, ranks.gather(found)), None)
