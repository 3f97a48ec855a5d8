"""Finds the first layer in which two stages of a model differ, and what is different about it.

Names do not pair the layers: fusing and folding move a value from one layer to another. So a layer counts
as unchanged if the other stage computes its output anywhere, or that of a layer that reads it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from qdqlint.report.figures import noise_ratio
from qdqlint.report.history import Change
from qdqlint.report.module_names import is_inside, joined
from qdqlint.worker.compare.tensors import Batch, as_called, as_float, is_dense
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.history.digests import differing
from qdqlint.worker.history.stages import LayerCall, ModelStage, VersionStage

_SAMPLED_VALUES = 2048
_MOST_NAMES = 16
_OF_MODES = {"p", "dropout", "track_running_stats", "drop_prob"}
"""Settings of the modules that have a training mode."""


@dataclass
class _SampledCall:
    """One call of a layer, with a sample of its output."""

    call: LayerCall
    occurrence: int
    """Among the calls of the same layer and op."""
    shape: torch.Size
    sample: Tensor
    readers: list[int] = field(default_factory=list)


def explained(
    change: Change, before: ModelStage, after: ModelStage, batch: Batch, same_db: float = 60.0
) -> Change:
    """Adds the layer, and the reason unless there is one. Outputs within `same_db` count as the same."""
    earlier, later = _records(before, batch), _records(after, batch)
    lost, new = _first_unmatched(earlier, later, same_db), _first_unmatched(later, earlier, same_db)
    # A layer that did nothing before, such as dropout in eval mode, shows only in the later stage.
    old = new and _namesake(new, earlier)
    if old and (lost is None or _position(old, earlier) < _position(lost, earlier)):
        lost = old
    elif lost:
        new = _namesake(lost, later)
    found = lost or new
    # A function that a `forward` calls, such as dropout, shows only in the next module.
    if found and change.reason == "training-mode" and found.call.is_module:
        found = found if _OF_MODES & found.call.settings.keys() else None
    if found:
        calls = sum(x.call.layer == found.call.layer and x.call.op == found.call.op for x in earlier)
        change = dataclasses.replace(change, layer=found.call.layer or None, calls=max(1, calls))
    if change.reason != "unknown":
        return change
    change = (lost and new and _by_calls(change, lost.call, new.call)) or _by_members(change, before, after)
    if change.names == ("eps",) and isinstance(before, VersionStage):
        return dataclasses.replace(change, norm_eps=_norm_eps(before.version.module()))
    return change


def _norm_eps(model: nn.Module) -> dict[str, float]:
    if not isinstance(model, fx.GraphModule):
        return {}
    norms = model.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
    return {
        str(getattr(ops.argument(x, "running_mean"), "target", "")): ops.argument(x, "eps") for x in norms
    }


def _records(stage: ModelStage, batch: Batch) -> list[_SampledCall]:
    records: list[_SampledCall] = []
    producers, counts = WeakIdKeyDictionary(), Counter[tuple[str, str]]()

    def visit(call: LayerCall, output: Tensor) -> Tensor:
        if output.numel() and is_dense(output) and not output.is_complex():
            for producer in (producers[each] for each in call.inputs if each in producers):
                records[producer].readers.append(len(records))
            producers[output] = len(records)
            counts[call.layer, call.op] += 1
            bare = dataclasses.replace(call, inputs=())
            records.append(_SampledCall(bare, counts[call.layer, call.op], output.shape, _sample(output)))
        return output

    with as_called(0, batch):
        stage.run(batch, visit)
    return records


def _sample(output: Tensor) -> Tensor:
    values = as_float(output).detach().flatten()
    if len(values) > _SAMPLED_VALUES:
        generator = torch.Generator().manual_seed(0)
        positions = torch.randint(len(values), (_SAMPLED_VALUES,), generator=generator, device="cpu")
        values = values[positions.to(values.device)]
    return values.to("cpu", torch.float64, copy=True).nan_to_num(0, 0, 0)


def _first_unmatched(
    records: Sequence[_SampledCall], others: Sequence[_SampledCall], same_db: float
) -> _SampledCall | None:
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for each in others:
        by_shape[each.shape].append(each.sample)
    samples = {shape: torch.stack(found) for shape, found in by_shape.items()}

    def is_computed(record: _SampledCall) -> bool:
        if record.shape not in samples:
            return False
        noise = (samples[record.shape] - record.sample).square().sum(1).min()
        return bool(noise <= noise_ratio(same_db) * record.sample.square().sum())

    matched: set[int] = set()
    for index, record in reversed(list(enumerate(records))):
        if not matched.isdisjoint(record.readers) or is_computed(record):
            matched.add(index)
    return next((each for index, each in enumerate(records) if index not in matched), None)


def _namesake(record: _SampledCall, others: Sequence[_SampledCall]) -> _SampledCall | None:
    named = [each for each in others if each.call.layer == record.call.layer]
    alike = [each for each in named if each.call.op == record.call.op]
    if not alike and not (record.call.is_module and all(each.call.is_module for each in named)):
        return None
    return next((each for each in alike or named if each.occurrence == record.occurrence), None)


def _position(record: _SampledCall, records: Sequence[_SampledCall]) -> int:
    return next(index for index, each in enumerate(records) if each is record)


def _by_calls(change: Change, old: LayerCall, new: LayerCall) -> Change | None:
    if old.op != new.op:
        return dataclasses.replace(change, reason="replaced", was=old.op, now=new.op)
    for name, was in old.settings.items():
        if (now := new.settings.get(name, was)) != was:
            texts = [f"{each:.4g}" if isinstance(each, float) else repr(each) for each in (was, now)]
            return dataclasses.replace(change, reason="setting", names=(name,), was=texts[0], now=texts[1])
    return None


def _by_members(change: Change, before: ModelStage, after: ModelStage) -> Change:
    """The members that differ, and of those the layer's own if it has any."""
    if not (isinstance(before, VersionStage) and isinstance(after, VersionStage)):
        return change
    old, new = before.version.digest, after.version.digest
    members = [each for each in differing(old, new) if each in old and each in new and each[1] != "_code"]
    own = [each for each in members if change.layer and is_inside(each[0], change.layer)]
    if not own and old.keys() != new.keys():  # The step has rebuilt the model, and any name may have moved.
        return change
    # The tensors of a quantized kernel lie in private members.
    names = (
        joined(*(x for x in joined(*each).split(".") if not x.startswith("_packed")))
        for each in own or members
    )
    found = tuple(dict.fromkeys(names))[:_MOST_NAMES]
    return dataclasses.replace(change, reason="values", names=found) if found else change
