"""Relates the conversions of a model that the script quantizes, and then quantizes further."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from qdqlint.report import Conversion
from qdqlint.report.chains import Link, with_earlier, with_later
from qdqlint.worker.analysis.analysis import Analysis
from qdqlint.worker.compare.tensors import Batch, as_called
from qdqlint.worker.history.before_conversion import StepsBeforeConversion
from qdqlint.worker.history.comparer import OutputComparer
from qdqlint.worker.history.model_record import Continuation
from qdqlint.worker.history.stages import Mode, VersionStage


class Chain:
    """The `last` conversion of a model, with the earlier ones among the run's `analyses`."""

    def __init__(self, last: Analysis, continuation: Continuation, analyses: Sequence[Analysis]) -> None:
        self.last = last
        self._before = continuation.before
        self._parts = {
            x: name for name, each in continuation.records for x in analyses if x.captured is each.captured
        }
        """The name of the module that each has converted."""
        self._uncalled = [each for each in self._parts if not each.called]

    def share_inputs(self) -> None:
        """A model that was only a step on the way is measured on what the script gave the last one."""
        for earlier in self._uncalled:
            for stored in self.last.called or self.last.captured.calibration.stored:
                for batch in self._inputs_of(earlier, stored.load) if earlier.wants_inputs() else ():
                    if replayable := earlier.captured.replayable(batch):
                        earlier.offer(replayable)

    def _inputs_of(self, earlier: Analysis, load: Callable[[], Batch]) -> list[Batch]:
        if not (name := self._parts[earlier]):
            return [load()]
        model = VersionStage(self._before, Mode(frozenset(), in_graphs=False)).module()
        found: list[Batch] = []

        def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append(Batch(args, kwargs).cloned())

        model.get_submodule(name).register_forward_pre_hook(keep, with_kwargs=True)
        with torch.no_grad(), as_called(0, batch := load()):
            batch.cloned().given_to(model)
        return found

    def results(self) -> Iterator[tuple[Analysis, Conversion]]:
        """Each with the layers that the others have quantized, and with their part of the loss."""
        if not self._parts:
            return
        links = {each: Link(each.result, part) for each, part in self._parts.items()}
        yield self.last, with_earlier(self.last.result, list(links.values()))
        for earlier in (each for each in self._uncalled if not self._parts[each]):
            others = [link for each, link in links.items() if each is not earlier]
            yield earlier, with_later(earlier.result, self.last.result, others)


def first_float_model(
    continuation: Continuation, steps: StepsBeforeConversion, comparer: OutputComparer
) -> VersionStage | None:
    """None if the script has changed the model since the earlier conversion, as by training it."""
    is_changed = comparer.is_change(VersionStage(continuation.converted, steps.eval_mode), steps.reference)
    return None if is_changed else VersionStage(continuation.before, steps.eval_mode)
