"""Looks for the causes of damage that the figures of single layers do not show."""

from __future__ import annotations

from collections.abc import Sequence

from qdqlint.report import Conversion
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch


def with_evidence(
    conversion: Conversion, captured: CapturedConversion, batches: Sequence[Batch], ranks: RankGroup
) -> Conversion:
    """Called once, on all ranks together. `batches` are those that this rank has compared."""
    return conversion
