"""Runs two module trees, with hooks on the modules that are layers."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.report import Conversion, Layer, Location
from qdqlint.worker.capture.constructions import Origin, tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import is_user_file, location_of, stack, user_location
from qdqlint.worker.compare.model_pair import Call, PassHook, Shadows, Site, Weight
from qdqlint.worker.compare.nesting import with_replaced
from qdqlint.worker.compare.tensors import Batch, as_float, float_tensors, is_dense, split_like
from qdqlint.worker.compare.tokens import Signature
from qdqlint.worker.flows.in_place.detaching import Detaching
from qdqlint.worker.flows.in_place.heap import return_freed_memory
from qdqlint.worker.flows.in_place.input_channels import InputChannels
from qdqlint.worker.flows.in_place.language_models import replayable
from qdqlint.worker.flows.in_place.linear_kernels import QuickLinears, gains_from_onednn, is_half_on_cpu
from qdqlint.worker.flows.in_place.state import ModelState

_Change = Callable[[Batch, list[Tensor]], list[Tensor]]
"""From a call's arguments and outputs to the outputs that the pass goes on with."""


@dataclass(frozen=True)
class LayerPair:
    """A layer as a module of the float model, its `reference`, and of the quantized one, with its sites."""

    layer: Layer
    reference: nn.Module
    counterpart: nn.Module
    alone: Callable[[Batch], Any] | None = None
    """Runs the quantized layer on float arguments."""
    weight: Weight | None = None
    weight_names: Sequence[str] = ("weight",)
    """The parameters of `reference` that stand side by side in the weight."""
    bias: Tensor | None = None
    """The one that goes with the stored weight, if that is not the float one."""
    input_sites: tuple[Site, ...] = ()
    """Those of the leading arguments. The first makes noise here if it is charged to this layer."""
    output_site: Site | None = None
    whole: Site | None = None
    """Stands for all the error of `alone`, in a layer whose tensors cannot be switched one by one."""
    input_channels: InputChannels | None = None
    """What a linear layer got during calibration, unless its weight was already fitted to that."""

    def with_layer(self, **changes: Any) -> LayerPair:
        return dataclasses.replace(self, layer=dataclasses.replace(self.layer, **changes))

    def parameters_from(self, weight: Tensor) -> dict[str, Tensor]:
        names = self.weight_names
        if len(names) == 1:
            return {names[0]: weight}
        return split_like(weight, {name: self.reference.get_parameter(name) for name in names})


class ModuleTreePair:
    """The model pair of two module trees. It watches and changes their layers through forward hooks."""

    def __init__(self, float_model: nn.Module, quantized_model: nn.Module, pairs: list[LayerPair]) -> None:
        self.pairs = pairs
        self.layers = [pair.layer for pair in pairs]
        self.weights = [pair.weight for pair in pairs if pair.weight]
        self.shadows: Callable[[dict[str, Any]], Shadows] = lambda custom: Shadows()
        """A flow that has candidates replaces it."""
        self.signature = Signature.of(float_model)
        self._state = ModelState(float_model, quantized_model)
        self._float_model = float_model
        self._quantized_model = quantized_model
        self._are_hooks_off = False
        self._last_kept: tuple[weakref.ref[Tensor], Batch] | None = None
        self._is_half_on_cpu = any(map(is_half_on_cpu, float_model.parameters()))
        self._bfloat16_backward = gains_from_onednn(float_model)
        # Where activations are rounded, a sum in another order would flip some of them.
        rounds = any(each.layer.input_qparams or each.layer.output_qparams for each in pairs)
        self._onednn_forward = self._bfloat16_backward and not rounds

    def captured(
        self, flow: str, quantized: nn.Module, origins: Mapping[str, Origin], **known: Any
    ) -> CapturedConversion:
        """The conversion of these models. `known` are the fields of `Conversion` that only the flow knows."""
        names = tuple(name for name, _ in self._float_model.named_modules() if name)
        model = type(self._float_model).__name__
        known = {"location": user_location(), "model": model, "modules": names, **known}
        conversion = Conversion(flow, layers=tuple(self.layers), tree=tree_of(origins), **known)
        models = self._float_model, self._quantized_model
        return CapturedConversion(conversion, self, quantized, lambda: models, replayable=replayable)

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        watched = [] if type(hook) is PassHook else self.pairs
        hooks = [(pair.reference, partial(self._hooked, hook, i)) for i, pair in enumerate(watched)]
        with contextlib.ExitStack() as stack:
            for index, pair in enumerate(watched):
                if pair.input_sites and pair.input_sites[0].layer == index and not pair.whole:
                    before = partial(self._hooked_input, hook, pair.input_sites[0])
                    stack.enter_context(pair.reference.register_forward_pre_hook(before))
            if torch.is_grad_enabled():
                stack.enter_context(Detaching())
            return self._run(self._float_model, batch, hooks)

    def _hooked_input(self, hook: PassHook, site: Site, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if self._are_hooks_off or not site.quantize or not args or not isinstance(args[0], Tensor):
            return None
        value = args[0].clone()  # The model may change its own in place later.
        seen = hook.noise(site, value, partial(site.quantize, value))
        return seen.clone(), *args[1:]  # The layer may too, while the hook still holds it.

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        def recording(index: int, arguments: Batch, outputs: list[Tensor]) -> list[Tensor]:
            record(index, outputs[0])
            return_freed_memory()
            return outputs

        hooks = [(pair.counterpart, partial(recording, index)) for index, pair in enumerate(self.pairs)]
        return self._run(self._quantized_model, batch, hooks)

    def _run(self, model: nn.Module, batch: Batch, hooks: Sequence[tuple[nn.Module, _Change]]) -> Any:
        def after(change: _Change, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            outputs = [] if self._are_hooks_off else float_tensors(output)
            if not outputs or (changed := change(Batch(args, kwargs), outputs)) is outputs:
                return None
            return with_replaced(output, outputs, changed)

        batch = batch.beside(self._float_model.parameters()).cloned()
        with contextlib.ExitStack() as stack:
            has_quick_backward = self._is_half_on_cpu or self._bfloat16_backward
            if self._onednn_forward or (has_quick_backward and torch.is_grad_enabled()):
                stack.enter_context(QuickLinears(self._bfloat16_backward, self._onednn_forward))
            stack.enter_context(evaluating(model))
            stack.enter_context(self._state.restored(model.modules()))
            for module, change in hooks:
                hook = partial(after, change)  # A scripted module's own method refuses it.
                stack.enter_context(nn.Module.register_forward_hook(module, hook, with_kwargs=True))
            return batch.given_to(model)

    def _hooked(self, hook: PassHook, index: int, arguments: Batch, outputs: list[Tensor]) -> list[Tensor]:
        output, *states = outputs
        pair, exact = self.pairs[index], output.detach()

        @cache
        def kept() -> Batch:
            return self._kept(arguments)

        def with_inputs(others: Sequence[Tensor]) -> Batch:
            batch = kept().cloned()
            return Batch((*(other.clone() for other in others), *batch.args[len(others) :]), batch.kwargs)

        def all_alone(others: Sequence[Tensor] = ()) -> list[Tensor]:
            assert pair.alone
            with self._without_hooks(pair):
                found = float_tensors(pair.alone(with_inputs(others)))
            return [as_float(each).to(exact.dtype) for each in found]

        # In half precision, a kernel's own arithmetic adds an error that is not the weight's.
        is_weight_only = (
            bool(pair.alone and not (pair.input_sites or pair.output_site)) and exact.itemsize > 2
        )
        # Only these are asked several times, and what is cached lives as long as the trace.
        outputs_alone = cache(all_alone) if pair.whole or is_weight_only else all_alone

        def alone(position: int = 0) -> Tensor:
            return outputs_alone()[position]

        def inputs() -> tuple[Tensor, ...]:
            operands = kept().args[: len(pair.input_sites) or 1]
            return tuple(takewhile(lambda x: isinstance(x, Tensor) and x.is_floating_point(), operands))

        def rerun(others: Sequence[Tensor], weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
            batch = with_inputs(others)
            replaced = {} if weight is None else pair.parameters_from(weight)
            replaced |= {} if bias is None else {"bias": bias}
            with self._without_hooks(pair):
                found = torch.func.functional_call(pair.reference, replaced, batch.args, batch.kwargs)
            return float_tensors(found)[0]

        def describe() -> Call:
            sites = (pair.input_sites or (None,))[: len(inputs())]
            own, kernel = (alone, lambda others: all_alone(others)[0]) if pair.alone else (None, None)
            return Call(index, inputs(), exact, own, rerun, sites, pair.output_site, kernel)

        if pair.whole and pair.alone:
            output = hook.noise(pair.whole, output, alone)
            # A model may read an LSTM's last state, and never its first output.
            states = [hook.noise(pair.whole, x, partial(alone, i)).clone() for i, x in enumerate(states, 1)]
        elif pair.weight and is_weight_only:
            output = hook.noise(pair.weight.site, output, alone)
        elif pair.weight:
            stored = pair.weight.stored
            output = hook.noise(pair.weight.site, output, lambda: rerun(inputs(), stored(), pair.bias))
        output = hook.call(index, output, describe)
        if (site := pair.output_site) and site.quantize and not pair.whole:
            output = hook.noise(site, output, partial(site.quantize, output))
        return_freed_memory()
        return [output.clone(), *states]

    def _kept(self, arguments: Batch) -> Batch:
        """A copy, since the model may change its tensors in place later. Layers that read one share it."""
        value = arguments.args[0] if len(arguments.args) == 1 and not arguments.kwargs else None
        if type(value) is not Tensor or not value.is_cpu or not is_dense(value):
            return arguments.cloned()
        last = self._last_kept
        if not (last and last[0]() is value and value.equal(last[1].args[0])):
            last = self._last_kept = weakref.ref(value), arguments.cloned()
        return last[1]

    @contextlib.contextmanager
    def _without_hooks(self, pair: LayerPair) -> Iterator[None]:
        before, self._are_hooks_off = self._are_hooks_off, True
        modules = (*pair.reference.modules(), *pair.counterpart.modules())
        state = self._state.restored(x for x in modules if not type(x).__module__.startswith("torch."))
        try:
            with torch.no_grad(), evaluating(pair.reference), evaluating(pair.counterpart), state:
                yield
        finally:
            self._are_hooks_off = before


def calling_line(boundary: Callable[..., Any]) -> Location | None:
    """The innermost line of the user's on the stack, inside the running function `boundary`."""
    inside = takewhile(lambda frame: frame.f_code is not boundary.__code__, stack(sys._getframe()))
    return next((location_of(frame) for frame in inside if is_user_file(frame.f_code.co_filename)), None)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without a call of `eval()`, which some models override and exported ones refuse."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
