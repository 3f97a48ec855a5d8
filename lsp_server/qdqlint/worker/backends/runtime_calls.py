"""The script's own calls of the ExecuTorch runtime, which reads an input in the exported memory layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.fx import Node

from qdqlint.report import Location
from qdqlint.report.lowering import MisreadInput
from qdqlint.worker import capture
from qdqlint.worker.backends import nodes, runtime
from qdqlint.worker.backends.isolation import isolated
from qdqlint.worker.backends.lowering_record import LoweringRecord
from qdqlint.worker.backends.program import Leaves, own_copy
from qdqlint.worker.capture.patching import OPTIONAL, adapting, when_imported
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.tensors import float_outputs
from qdqlint.worker.flows.wrapping import wrap_optional

_SAME_DB = 80.0


@dataclass(frozen=True)
class _RuntimeCall:
    location: Location | None
    method: str
    inputs: Leaves

    def fits(self, record: LoweringRecord) -> bool:
        """The runtime may have loaded a file, so only names and shapes tell which program it runs."""
        if not record.serialized or record.method != self.method:
            return False
        expected = record.stages["serialized"].inputs
        return len(expected) == len(self.inputs) and all(map(_has_shape, self.inputs, expected))

    def in_other_layout(self, record: LoweringRecord) -> int | None:
        """The index of the first input that is not laid out as it was exported."""
        for index, (value, node) in enumerate(
            zip(self.inputs, record.stages["serialized"].inputs, strict=True)
        ):
            if isinstance(value, Tensor) and not value.is_contiguous(
                memory_format=runtime.layout_of(node, value)
            ):
                return index
        return None


class _RuntimeCalls(dict[tuple[Any, ...], _RuntimeCall]):
    """The first for each line, method and layout of the inputs."""


def install() -> None:
    with adapting("executorch", OPTIONAL):
        when_imported("executorch.runtime", _wrap_execute)


def _wrap_execute(module: ModuleType) -> None:
    wrap_optional(module, "Method.execute", _executing)


def _executing(run: capture.Listener, real: Callable[..., Any], method: Any, inputs: Any) -> Any:
    outputs = real(method, inputs)
    values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    layouts = [each.is_contiguous() for each in values if isinstance(each, Tensor) and each.dim() == 4]
    calls, place = capture.state().part(_RuntimeCalls), (user_location(), method.metadata.name())
    if layouts and (key := (*place, *layouts)) not in calls:
        with run.recording():
            calls[key] = _RuntimeCall(*place, list(map(own_copy, values)))
        run.used(True)  # A later run that stops early must get this far.
    return outputs


def misread_input(record: LoweringRecord, records: Sequence[LoweringRecord]) -> MisreadInput | None:
    """Among the calls that suit none of the run's `records`, and that fit none after `record`.

    Raises what `isolated` does.
    """
    for call in capture.state().part(_RuntimeCalls).values():
        indices = {each: call.in_other_layout(each) for each in records if call.fits(each)}
        index = indices.get(record)
        if index is None or None in indices.values() or record is not list(indices)[-1]:
            continue
        sqnr_db = isolated(partial(_against_exported_layout, record, call.inputs))
        if sqnr_db is not None and sqnr_db < _SAME_DB:  # A delegate may read the layout from the tensor.
            return MisreadInput(call.location, index, not call.inputs[index].is_contiguous(), sqnr_db)
    return None


def _against_exported_layout(record: LoweringRecord, inputs: Leaves) -> float | None:
    load = partial(
        runtime.load,
        record.serialized.buffer,
        record.method,
        record.stages["serialized"].inputs,
        [each.backend_id for each in record.partitions],
        runtime.external_data(record.serialized),
    )
    sums = OutputSums(detailed=False)
    sums.add(float_outputs(load()(inputs)), float_outputs(load(keeps_layout=True)(inputs)))
    error = sums.total.error()
    return error.sqnr_db if error else None


def _has_shape(value: Any, node: Node) -> bool:
    fakes = nodes.tensors_of(node)
    if not (fakes and isinstance(value, Tensor)):
        return not fakes and not isinstance(value, Tensor)
    sizes = zip(value.shape, fakes[0].shape, strict=False)
    return value.dim() == fakes[0].dim() and all(
        not isinstance(own, int) or own == size for size, own in sizes
    )
