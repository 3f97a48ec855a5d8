"""Under QAT, the fake-quantized model as a stage between the float and the converted one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qdqlint.report import Output
from qdqlint.worker.compare.model_pair import ModelPair, PassHook
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.rank_group import RankGroup
from qdqlint.worker.compare.tensors import Batch, Outputs, as_called
from qdqlint.worker.compare.tokens import Tokens


class QatStage:
    """Compares the fake-quantized model with the float and the converted one, if there is such a model."""

    def __init__(self, models: ModelPair, fake_quantized: Callable[[Batch], Any] | None) -> None:
        self._models = models
        self._fake_quantized = fake_quantized
        self._against_float = OutputSums(detailed=False)
        self._converted = OutputSums(detailed=False)
        self._failure: str | None = None

    @torch.no_grad()
    def add(self, batch: Batch, seed: int) -> None:
        def outputs(run: Callable[[Batch], Any]) -> Outputs:
            with as_called(seed, batch):
                return Tokens(self._models.signature, batch).compared(run(batch.cloned()))

        if self._fake_quantized is None or self._failure:
            return
        try:
            fake = outputs(self._fake_quantized)
        except (RuntimeError, AssertionError) as error:  # It need not take all that the converted one takes.
            self._failure = str(error).partition("\n")[0] or type(error).__name__
            return
        self._against_float.add(outputs(partial(self._models.run_float, hook=PassHook())), fake)
        self._converted.add(fake, outputs(partial(self._models.run_quantized, record=lambda *_: None)))

    def merge_ranks(self, ranks: RankGroup) -> None:
        first, *others = ranks.gather((self._against_float, self._converted, self._failure))
        self._against_float, self._converted, self._failure = first
        for against_float, converted, failure in others:
            self._against_float.merge(against_float)
            self._converted.merge(converted)
            self._failure = self._failure or failure

    def attach(self, output: Output) -> Output:
        return dataclasses.replace(
            output,
            fake_against_float=self._against_float.total.error(),
            converted_against_fake=self._converted.total.error(),
        )

    def notes(self) -> list[str]:
        if not self._failure:
            return []
        return [f"The fake-quantized model is not compared on every batch, since it failed: {self._failure}"]
