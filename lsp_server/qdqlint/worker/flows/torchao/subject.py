"""Pairs the layers of a model that `quantize_` has changed with what they were before."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from qdqlint.report import Calibration, ConfigSource, Conversion, Layer, Location, QParams
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.constructions import Origin, origins_of, tree_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import is_user_file, location_of, stack
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.model_pair import PassHook, Site, Weight
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.modules.pair import ModuleTreePair, Pair, evaluating
from qdqlint.worker.flows.torchao import language, tensors
from qdqlint.worker.flows.torchao.candidates import build_shadows
from qdqlint.worker.flows.torchao.heap import return_freed_memory
from qdqlint.worker.flows.torchao.originals import fake_quantized_model, float_model, original_of
from qdqlint.worker.flows.torchao.overrides import Applied, judge_rules, matrices
from qdqlint.worker.flows.torchao.spilled import address, loaded
from qdqlint.worker.flows.torchao.twins import twin_of

_RESCALED = "Weights and inputs are rescaled inside the layers; they are compared with that scaling undone."
_NO_ROOM = "Float weights stay in memory, since no temporary folder takes them ({}). TMPDIR can name another."


class _Subject(ModuleTreePair):
    def __init__(self, reference: nn.Module, quantized: nn.Module, pairs: Sequence[Pair]) -> None:
        super().__init__(reference, quantized, pairs, partial(build_shadows, pairs))
        self._widths = language.vocabularies(reference)
        self._unlocated = list(enumerate(pairs))
        self._have_run: set[int] = set()

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        with contextlib.ExitStack() as hooks:
            for index, pair in self._unlocated:
                hooks.enter_context(pair.reference.register_forward_pre_hook(partial(self._locate, index)))
            output = super().run_float(language.arguments_of(batch), hook)
        if self.layers and not self._have_run:
            raise RuntimeError("none of the model's layers ran; is its `forward` replaced by a closure?")
        self._unlocated = [(index, pair) for index, pair in self._unlocated if index not in self._have_run]
        return language.compared_output(output, batch, self._widths)

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        def recording(index: int, output: Tensor) -> None:
            record(index, output)
            return_freed_memory()

        output = super().run_quantized(language.arguments_of(batch), recording)
        return language.compared_output(output, batch, self._widths)

    def run_other(self, model: nn.Module, batch: Batch) -> Any:
        arguments = language.arguments_of(batch).cloned()
        with evaluating(model):
            return language.compared_output(model(*arguments.args, **arguments.kwargs), batch, self._widths)

    def _locate(self, index: int, *_: Any) -> None:
        self._have_run.add(index)
        layer, call = self.layers[index], _calling_line()
        if call and call not in layer.calls:
            self.layers[index] = dataclasses.replace(layer, calls=(*layer.calls, call))


def _calling_line() -> Location | None:
    inside = takewhile(lambda frame: frame.f_code is not _Subject.run_float.__code__, stack(sys._getframe()))
    return next((location_of(frame) for frame in inside if is_user_file(frame.f_code.co_filename)), None)


def conversion_of(root: nn.Module, steps: Sequence[Applied], seen: BatchStore) -> CapturedConversion:
    reference, quantized = float_model(root), twin_of(root)
    references, counterparts, lives = (dict(each.named_modules()) for each in (reference, quantized, root))
    origins = origins_of(root)
    pairs: list[Pair] = []
    counted: set[int] = set()
    for name, module in references.items():
        live = lives.get(name)  # None where its parent was replaced as a whole.
        if live is not None and (original_of(live).is_replaced or _is_layer(module)):
            pairs.append(_pair(len(pairs), name, module, counterparts[name], live, origins[name], counted))
    overrides, layers = judge_rules(steps, [pair.layer for pair in pairs], references)
    pairs = [dataclasses.replace(pair, layer=layer) for pair, layer in zip(pairs, layers, strict=True)]

    last = steps[-1].step
    is_rescaled = any(applied.step.dialect == "rescaling" for applied in steps)
    spared = [layer.fqn for layer in layers if layer.module in last.spared and layer.op == "linear"]
    notes = [_RESCALED] * is_rescaled + [f"transformers keeps {name} in float by default." for name in spared]
    if no_room := next(filter(None, (original_of(module).no_room for module in lives.values())), None):
        notes.append(_NO_ROOM.format(no_room))
    run = Conversion(
        "torchao",
        last.called_at,
        model=type(root).__name__,
        layers=tuple(layers),
        modules=tuple(filter(None, references)),
        tree=tree_of(origins),
        overrides=tuple(overrides),
        config=ConfigSource(last.dialect, last.location, last.location, last.called_at),
        calibration=Calibration(seen.count, seen.samples, len(last.quantized)) if is_rescaled else None,
        notes=tuple(notes),
    )
    models, trained = _Subject(reference, quantized, pairs), fake_quantized_model(root)
    return CapturedConversion(
        run,
        models,
        root,
        lambda: (reference, quantized),
        seen,
        fake_quantized=None if trained is None else partial(models.run_other, trained),
        replayable=language.replayable,
    )


def _is_layer(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention)
    return is_leaf and bool(matrices(module))


def _pair(
    index: int,
    name: str,
    module: nn.Module,
    counterpart: nn.Module,
    live: nn.Module,
    origin: Origin,
    counted: set[int],
) -> Pair:
    """`counted` gathers the float weights whose bytes a layer has claimed, so that a tied one counts once."""
    original, values = original_of(live), matrices(module)
    stored = {key: each for key, each in matrices(counterpart).items() if key in original.parameters}
    qparams = {key: tensors.weight_qparams(each) for key, each in stored.items()}
    kept = {address(each): each for key, each in values.items() if key not in stored}
    size = sum(stored_bytes(values[key], qparams[key], 0) for key in stored)
    size += sum(stored_bytes(each, None, 0) for place, each in kept.items() if place not in counted)
    counted.update(kept)
    layer = Layer(
        name or type(module).__name__,
        "linear" if isinstance(module, nn.Linear) else type(module).__name__.lower(),
        original.is_replaced,
        module=name,
        definition=origin.definition,
        library_definition=origin.library,
        weight_bytes=size,
    )
    if not layer.quantized:
        return Pair(layer, module, counterpart)

    def alone(arguments: Batch) -> Any:
        return counterpart(*arguments.args, **arguments.kwargs)

    if not stored:
        return Pair(layer, module, counterpart, alone, whole=Site(index, "output", QParams("custom")))
    key, tensor = next(iter(stored.items()))
    site = Site(index, "weight", qparams[key], channel_dim=0)
    weight = Weight(site, partial(loaded, values[key]), partial(tensors.dequantized, tensor))
    inputs = None if isinstance(module, nn.Embedding) else tensors.input_qparams(tensor)
    layer = dataclasses.replace(layer, weight_qparams=site.qparams, input_qparams=(inputs,) if inputs else ())
    if len(original.parameters) > 1 or not tensors.is_understood(tensor):
        return Pair(layer, module, counterpart, alone, weight, key, whole=site)
    channels = -1 if tensor.dim() == 2 else 1
    input_site = Site(index, "input", inputs, tensors.input_quantizer(tensor), channels) if inputs else None
    return Pair(layer, module, counterpart, alone, weight, key, input_site)
