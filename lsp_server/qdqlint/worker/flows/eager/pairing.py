"""Pairs the modules of a float model with the quantized kernels of the same names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub
from torch.nn.utils.parametrize import type_before_parametrizations

from qdqlint.worker.capture.constructions import Origin
from qdqlint.worker.compare.model_pair import PassHook, Site
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder, ModuleCalls, TensorScale
from qdqlint.worker.flows.in_place.layers import ModuleReader, Quantization, pair_layers, side_by_side
from qdqlint.worker.flows.in_place.pair import LayerPair, ModuleTreePair
from qdqlint.worker.flows.native import kernels
from qdqlint.worker.flows.native.functional_module import FunctionalModule

_ROUNDING = ("AvgPool", "AdaptiveAvgPool", "Sigmoid", "Hardsigmoid", "Tanh", "GELU", "Upsample")
"""Modules that `convert` leaves alone, and that round their result if they get a quantized tensor."""


class EagerPair(ModuleTreePair):
    """The model pair of our copy of a float model, which it changes, and the model that `recorder` runs.

    `fusions` are the ops that went into each module. It records further batches for as long as a quantized
    layer has not been reached.
    """

    def __init__(
        self,
        float_model: nn.Module,
        counterparts: Mapping[str, nn.Module],
        recorder: CallRecorder,
        origins: Mapping[str, Origin],
        fusions: Mapping[str, tuple[str, ...]],
    ) -> None:
        modules = {name: each for name, each in float_model.named_modules() if not kernels.is_kernel(each)}
        counterparts = {name: each for name, each in counterparts.items() if name in modules}
        fused = {name: fused_ops([*x.children()]) for name, x in modules.items() if kernels.is_fused(x)}
        # A fused module goes on the line of its first member.
        origins = {**origins, **{name[:-2]: each for name, each in origins.items() if name.endswith(".0")}}
        pairs = pair_layers(_KernelReader(recorder), float_model, counterparts, origins, {**fused, **fusions})
        for pair in pairs:
            if pair.alone and getattr(pair.reference, "inplace", False):
                vars(pair.reference)["inplace"] = False  # Its input is needed after the call.
        super().__init__(float_model, recorder.model, _as_recorded(pairs, recorder))
        self._recorder = recorder

    def update(self, pairs: Sequence[LayerPair]) -> None:
        self.pairs[:], self.layers[:] = pairs, [pair.layer for pair in pairs]

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        recorded = self._recorder.by_module
        if any(pair.alone and pair.counterpart not in recorded for pair in self.pairs):
            is_first = not recorded
            self._recorder.add(batch)
            if is_first:
                self.update(_as_recorded(self.pairs, self._recorder))
        return super().run_float(batch, hook)


class _KernelReader(ModuleReader):
    includes_children = True
    weights = staticmethod(kernels.matrices)

    def __init__(self, recorder: CallRecorder) -> None:
        self._recorder = recorder

    def is_leaf(self, reference: nn.Module) -> bool:
        is_whole = kernels.is_fused(reference) or type(reference) is nn.MultiheadAttention
        return is_whole or next(reference.children(), None) is None

    def op(self, reference: nn.Module) -> str:
        if isinstance(reference, FunctionalModule):
            return "functional"
        if isinstance(reference, QuantStub):
            return "quantize"
        bases = type(kernels.head_of(reference)).__mro__
        known = (cls for cls in bases if cls is not nn.Module and getattr(nn, cls.__name__, None) is cls)
        return next(known, bases[0]).__name__.lower()

    def run_alone(self, counterpart: nn.Module, arguments: Batch) -> Any:
        return self._recorder.run_alone(counterpart, arguments)

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        matrices, is_kernel = kernels.matrices(reference), kernels.is_kernel(counterpart)
        if not matrices:
            calls = self._recorder.by_module.get(counterpart, ModuleCalls())
            rounds = (
                is_kernel
                or counterpart in self._recorder.wrong
                or (calls.output and type(reference).__name__.startswith(_ROUNDING))
            )
            # A bare op's harm is charged to its reader, and after the last op there is no other.
            is_last_reader = calls.harmed and isinstance(reference, DeQuantStub)
            return Quantization() if rounds or is_last_reader else None
        # Another class that is no kernel comes from a mapping of the user's own, or is a wrapper with stubs.
        is_swapped = type_before_parametrizations(reference) is not type_before_parametrizations(counterpart)
        if not (is_kernel or is_swapped):
            return None
        inner = next(filter(kernels.is_kernel, reversed(list(counterpart.children()))), counterpart)
        stored = kernels.stored_weight(counterpart if is_kernel else inner, len(matrices))
        if stored is None or stored[0].shape != side_by_side(list(matrices.values())).shape:
            return Quantization(is_complete=False)
        return Quantization(
            stored[1],
            lambda: stored[0],
            # A recurrent kernel rounds its state at each step, which no switch outside it can do.
            is_complete=is_kernel and not isinstance(reference, kernels.RECURRENT),
            weight_names=list(matrices),
            channel_dim=int(self.op(reference).startswith("convtranspose")),
        )


def fused_ops(group: Sequence[nn.Module]) -> tuple[str, ...]:
    names = (type(each).__name__.lower() for each in group[1:])
    return tuple("batch_norm" if name.startswith("batchnorm") else name for name in names)


def _as_recorded(pairs: list[LayerPair], recorder: CallRecorder) -> list[LayerPair]:
    names = {pair.counterpart: pair.layer.fqn for pair in pairs}

    def with_readers(pair: LayerPair) -> LayerPair:
        calls = recorder.by_module.get(pair.counterpart)
        readers = recorder.needing(calls.output) if calls and calls.output else None
        if readers is None or not all(each in names for each in readers):
            return pair
        return pair.with_layer(kernel_readers=tuple(names[x] for x in readers if x is not pair.counterpart))

    return list(map(with_readers, _with_activations(pairs, recorder.by_module)))


def _with_activations(pairs: list[LayerPair], recorded: Mapping[nn.Module, ModuleCalls]) -> list[LayerPair]:
    """Adds the sites of outputs and inputs. A tensor that no layer rounded is charged to its first reader."""
    sites: dict[TensorScale, Site] = {}

    def with_output(index: int, pair: LayerPair) -> LayerPair:
        calls = recorded.get(pair.counterpart, ModuleCalls())
        pair = pair.with_layer(op=calls.method or pair.layer.op, calls=tuple(calls.lines))
        scale = calls.output if calls.inputs else _static_output(pair.counterpart)
        if scale is None or pair.whole or not pair.alone:
            return pair
        site = Site(index, "output", scale.qparams, scale.round, _channel_dim(pair))
        sites.setdefault(scale, site)
        observed = pair.layer.output_qparams
        pair = pair.with_layer(output_qparams=observed if observed and observed.observer else scale.qparams)
        return dataclasses.replace(pair, output_site=site)

    def with_inputs(index: int, pair: LayerPair) -> LayerPair:
        weight, calls = pair.layer.weight_qparams, recorded.get(pair.counterpart, ModuleCalls())
        found = []
        if kernels.is_dynamic(pair.counterpart):
            if not weight or weight.dtype != "float16":
                found = [Site(index, "input", kernels.dynamic_input(), kernels.round_dynamically)]
        elif pair.layer.quantized and len(calls.inputs) == 1:
            for scale in filter(None, next(iter(calls.inputs))):
                own = Site(index, "input", scale.qparams, scale.round, _channel_dim(pair))
                if op := calls.harmed.get(scale):  # It has another layer's scale, but not its values.
                    owner = pairs[sites[scale].layer].layer.fqn if scale in sites else None
                    pair = pair.with_layer(clipped_by=dataclasses.replace(op, scale_from=owner))
                found.append(own if op else sites.setdefault(scale, own))
        pair = pair.with_layer(input_qparams=tuple(site.qparams for site in found))
        return dataclasses.replace(pair, input_sites=tuple(found))

    pairs = [with_output(index, pair) for index, pair in enumerate(pairs)]
    return [with_inputs(index, pair) for index, pair in enumerate(pairs)]


def _static_output(module: Any) -> TensorScale | None:
    if not kernels.has_static_output(module):
        return None
    return TensorScale(float(module.scale), int(module.zero_point), getattr(module, "dtype", torch.quint8))


def _channel_dim(pair: LayerPair) -> int:
    return -1 if pair.layer.op in ("linear", "layernorm") else 1
