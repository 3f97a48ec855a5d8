"""Runs two module trees, with hooks on the modules that are layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Layer
from qdqlint.worker.compare.model_pair import Call, PassHook, Shadows, Site, Weight
from qdqlint.worker.compare.tensors import Batch, as_float, map_tensors, named_tensors
from qdqlint.worker.flows.modules.half_precision import QuickBackward, is_half_on_cpu

_Change = Callable[[Batch, Sequence[Tensor]], Sequence[Tensor]]
"""From a call's arguments and outputs to the outputs that the pass goes on with."""


@dataclass(frozen=True)
class Pair:
    """A layer in both models."""

    layer: Layer
    reference: nn.Module
    counterpart: nn.Module | None = None
    alone: Callable[[Batch], Any] | None = None
    """Runs the quantized layer on float arguments."""
    weight: Weight | None = None
    weight_name: str = "weight"
    """Its name in `reference`."""
    input_site: Site | None = None
    """That of the first argument. It makes noise here only if it is charged to this layer."""
    output_site: Site | None = None
    whole: Site | None = None
    """Stands for all the error of `alone`, in a layer whose tensors cannot be switched one by one."""
    further_input_sites: tuple[Site | None, ...] = ()
    """Those of the arguments after the first, where they are operands too."""
    weight_parameters: Callable[[Tensor], dict[str, Tensor]] | None = None
    """The parameters of `reference` that the weight stands for, where `weight_name` does not say it."""


class ModuleTreePair:
    def __init__(
        self,
        float_model: nn.Module,
        quantized_model: nn.Module,
        pairs: Sequence[Pair],
        shadows: Callable[[dict[str, Any]], Shadows] = lambda custom: Shadows(),
    ) -> None:
        self.layers = [pair.layer for pair in pairs]
        self.weights = [pair.weight for pair in pairs if pair.weight]
        self.shadows = shadows
        self._float_model = float_model
        self._quantized_model = quantized_model
        self._pairs = pairs
        self._aside = False
        self._is_half_on_cpu = any(map(is_half_on_cpu, float_model.parameters()))

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        hooks = [(pair.reference, partial(self._tapped, hook, i)) for i, pair in enumerate(self._pairs)]
        with contextlib.ExitStack() as stack:
            for index, pair in enumerate(self._pairs):
                if (site := pair.input_site) and site.layer == index and not pair.whole:
                    before = partial(self._tapped_input, hook, site)
                    stack.enter_context(pair.reference.register_forward_pre_hook(before))
            if self._is_half_on_cpu and torch.is_grad_enabled():
                stack.enter_context(QuickBackward())
            return self._run(self._float_model, batch, hooks)

    def _tapped_input(self, hook: PassHook, site: Site, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if self._aside or not site.quantize or not args or not isinstance(args[0], Tensor):
            return None
        value = args[0].clone()  # The model may change its own in place later.
        return hook.noise(site, value, partial(site.quantize, value)), *args[1:]

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        def recording(index: int, arguments: Batch, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            record(index, outputs[0])
            return outputs

        pairs = enumerate(self._pairs)
        hooks = [
            (pair.counterpart, partial(recording, index))
            for index, pair in pairs
            if pair.counterpart is not None
        ]
        return self._run(self._quantized_model, batch, hooks)

    def _run(
        self,
        model: nn.Module,
        batch: Batch,
        hooks: Sequence[tuple[nn.Module, _Change]],
    ) -> Any:
        def after(change: _Change, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            outputs = [] if self._aside else _real_tensors(output)
            if not outputs or (changed := change(Batch(args, kwargs), outputs)) is outputs:
                return None
            replacements = dict(zip(map(id, outputs), changed, strict=True))
            return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), output)

        batch = batch.beside(self._float_model.parameters()).cloned()
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(model))
            for module, change in hooks:
                stack.enter_context(module.register_forward_hook(partial(after, change), with_kwargs=True))
            return model(*batch.args, **batch.kwargs)

    def _tapped(
        self, hook: PassHook, index: int, arguments: Batch, outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        output, *states = outputs
        pair, exact = self._pairs[index], output.detach()

        @cache
        def kept() -> Batch:
            return arguments.cloned()  # The model may change its tensors in place later.

        def all_alone() -> list[Tensor]:
            assert pair.alone
            with self._off_the_record(pair):
                found = _real_tensors(pair.alone(kept().cloned()))
            return [as_float(each).to(exact.dtype) for each in found]

        # Only a whole layer is asked several times, and what is cached lives as long as the trace.
        outputs_alone = cache(all_alone) if pair.whole else all_alone

        def alone(position: int = 0) -> Tensor:
            return outputs_alone()[position]

        def inputs() -> tuple[Tensor, ...]:
            operands = kept().args[: 1 + len(pair.further_input_sites)]
            return tuple(
                takewhile(lambda each: isinstance(each, Tensor) and each.is_floating_point(), operands)
            )

        def rerun(others: Sequence[Tensor], weight: Tensor | None) -> Tensor:
            batch = kept().cloned()
            args = (*(other.clone() for other in others), *batch.args[len(others) :])
            replaced = {} if weight is None else {pair.weight_name: weight}
            if weight is not None and pair.weight_parameters:
                replaced = pair.weight_parameters(weight)
            with self._off_the_record(pair):
                found = main_tensor(torch.func.functional_call(pair.reference, replaced, args, batch.kwargs))
            assert found is not None
            return found

        def describe() -> Call:
            sites = (pair.input_site, *pair.further_input_sites)[: len(inputs())]
            return Call(index, inputs(), exact, alone if pair.alone else None, rerun, sites, pair.output_site)

        if pair.whole and pair.alone:
            output = hook.noise(pair.whole, output, alone)
            # A model may read an LSTM's last state, and never its first output.
            states = [
                hook.noise(pair.whole, each, partial(alone, i)).clone() for i, each in enumerate(states, 1)
            ]
        elif pair.weight:
            stored = pair.weight.stored
            output = hook.noise(pair.weight.site, output, lambda: rerun(inputs(), stored()))
        output = hook.call(index, output, describe)
        if (site := pair.output_site) and site.quantize and not pair.whole:
            output = hook.noise(site, output, partial(site.quantize, output))
        return [output.clone(), *states]

    @contextlib.contextmanager
    def _off_the_record(self, pair: Pair) -> Iterator[None]:
        counterpart = self._quantized_model if pair.counterpart is None else pair.counterpart
        before, self._aside = self._aside, True
        try:
            with torch.no_grad(), evaluating(pair.reference), evaluating(counterpart):
                yield
        finally:
            self._aside = before


def main_tensor(output: Any) -> Tensor | None:
    return next(iter(_real_tensors(output)), None)


def _real_tensors(output: Any) -> list[Tensor]:
    tensors = (tensor for _, tensor in named_tensors(output, ""))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_quantized]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without `eval()`, which some models override and exported ones refuse."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
