"""Takes stock of the quantized model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from torch import fx

from qdqlint.report import Conversion
from qdqlint.report.inventory import FloatOp, Inventory
from qdqlint.worker.analysis.float_ops import float_ops_of_graph, float_ops_of_pass
from qdqlint.worker.analysis.saved_size import saved_size, unused_size
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.tensors import Batch


def with_inventory(
    conversion: Conversion, captured: CapturedConversion, batches: Sequence[Batch]
) -> Conversion:
    """Without `batches`, the ops in float are listed only where that takes no pass."""
    inventory, notes = Inventory(), list(conversion.notes)
    with _noting("The saved size is not measured", notes):
        saved = captured.as_saved() if captured.as_saved else captured.quantized
        inventory = Inventory(*saved_size(saved), unused_size(captured.quantized))
    with _noting("The ops in float are not listed", notes):
        inventory = dataclasses.replace(inventory, float_ops=_float_ops(conversion, captured, batches))
    return dataclasses.replace(conversion, inventory=inventory, notes=tuple(notes))


def _float_ops(
    conversion: Conversion, captured: CapturedConversion, batches: Sequence[Batch]
) -> tuple[FloatOp, ...]:
    if isinstance(captured.quantized, fx.GraphModule):
        return float_ops_of_graph(captured.quantized, conversion.layers)
    # With one stub nothing is quantized a second time, which spares most models the pass.
    stubs = sum(layer.op == "quantize" for layer in conversion.layers)
    return float_ops_of_pass(captured.models, batches[0]) if stubs > 1 and batches else ()


@contextlib.contextmanager
def _noting(loss: str, notes: list[str]) -> Iterator[None]:
    """A model may hold anything, and one that cannot be saved still has its other figures."""
    try:
        yield
    except Exception as error:
        notes.append(f"{loss}: {type(error).__name__}: {error}")
