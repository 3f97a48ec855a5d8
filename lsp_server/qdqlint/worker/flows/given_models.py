"""Two models that the caller hands over, however the second was made from the first."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from qdqlint.report import QParams
from qdqlint.worker import flows
from qdqlint.worker.capture.constructions import Origin, origins_of
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.compare.tensors import Batch, as_called, float_outputs, same_randomness
from qdqlint.worker.flows.eager.copies import quantized_copy
from qdqlint.worker.flows.eager.kernel_inputs import CallRecorder
from qdqlint.worker.flows.eager.pairing import EagerPair
from qdqlint.worker.flows.eager.refolding import refolded
from qdqlint.worker.flows.in_place.bare_weights import bare_weights
from qdqlint.worker.flows.in_place.layers import ModuleReader, Quantization, pair_layers
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.pair import LayerPair, ModuleTreePair, evaluating
from qdqlint.worker.flows.in_place.shared_copies import shared_copy
from qdqlint.worker.flows.in_place.spill import SpilledTensor, loaded
from qdqlint.worker.flows.in_place.state import ModelState
from qdqlint.worker.flows.in_place.weight_parameters import lacks_a_parameter, register_weights
from qdqlint.worker.flows.model_copies import call_model
from qdqlint.worker.flows.native import kernels
from qdqlint.worker.flows.pt2e import unfolding
from qdqlint.worker.flows.rescaling import rescaled, without_input_factors
from qdqlint.worker.flows.torchao import tensors

_UNPAIRED = "No module differs from its namesake in the float model, so only the outputs are compared."
_RESCALED = (
    "Channels were rescaled between layers; the layers are compared with the float model rescaled alike."
)
_UNRELATED = (
    "The weight of {} is no rounding of the float one, as after a rotation. "
    "The output's figures hold, but those of such layers count that change as error."
)
_ROUNDING_STEPS = 4
"""Weights that were rescaled twice, or in another order, differ by this many times their precision."""
_REFERENCE = "A reference model rounds activations between its modules; no layer is charged with that error."


def conversion_of(
    float_model: nn.Module, quantized_model: nn.Module, batches: Sequence[Batch]
) -> CapturedConversion:
    if isinstance(quantized_model, fx.GraphModule) and unfolding.is_converted(quantized_model):
        captured = unfolding.conversion_of(float_model, quantized_model, batches[0])
        return replace(captured, given=batches)

    origins = origins_of(float_model)
    float_model, quantized_model = map(_with_registered_weights, (float_model, quantized_model))
    if library := _library_of(quantized_model):
        quantized_model = library.runnable(quantized_model)
    weights = partial(_dequantized, library, float_model, _namesakes(float_model, quantized_model))
    smoothed = rescaled(float_model, weights, batches[0])
    reference = float_model if smoothed is None else smoothed
    if library:
        pairs = pair_layers(library, reference, _namesakes(reference, quantized_model), origins)
        models, flow = ModuleTreePair(reference, quantized_model, pairs), library.flow
    else:
        models, flow = _paired(reference, quantized_model, origins, batches[0]), _flow_of(quantized_model)
    notes = (_UNPAIRED,) * (not any(layer.quantized for layer in models.layers))
    notes += (_RESCALED,) * (smoothed is not None)
    if library and (unrelated := next(filter(_is_unrelated, models.pairs), None)):
        notes += (_UNRELATED.format(unrelated.layer.fqn),)
    notes += (_REFERENCE,) * any(map(kernels.is_reference, quantized_model.modules()))
    modules = tuple(name for name, _ in float_model.named_modules() if name)
    captured = models.captured(flow, quantized_model, origins, modules=modules, notes=notes)
    as_saved = partial(library.as_saved, quantized_model) if library else None
    return replace(captured, given=batches, as_saved=as_saved)


def _with_registered_weights(model: nn.Module) -> nn.Module:
    if any(map(lacks_a_parameter, model.modules())):
        register_weights(model := shared_copy(model))
    return model


@torch.no_grad()
def _is_unrelated(pair: LayerPair) -> bool:
    """Even rounding every value to zero would come closer."""
    if not pair.weight:
        return False
    value = pair.weight.value().float()
    return bool((pair.weight.stored().to(value) - value).norm() > value.norm())


def _library_of(model: nn.Module) -> InPlaceLibrary | None:
    return next((x for x in flows.imported_libraries() if any(map(x.recognizes, model.modules()))), None)


def _flow_of(model: nn.Module) -> str:
    if any(map(_is_torchao, model.parameters())):
        return "torchao"
    return "fx" if isinstance(model, fx.GraphModule) else "eager"


def _namesakes(float_model: nn.Module, quantized_model: nn.Module) -> dict[str, nn.Module]:
    """The whole model may sit in a wrapper, as in a `QuantWrapper`, which puts a prefix on every name."""
    wanted = {name for name, _ in float_model.named_modules()}
    roots = (quantized_model, *quantized_model.children())
    trees = (dict(root.named_modules(remove_duplicate=False)) for root in roots)
    return max(trees, key=lambda tree: len(wanted.intersection(tree)))


def _dequantized(
    library: InPlaceLibrary | None, float_model: nn.Module, counterparts: Mapping[str, nn.Module], name: str
) -> Tensor | None:
    module = counterparts.get(name)
    if library and module is not None and library.recognizes(module):
        found = library.quantization(float_model.get_submodule(name), module)
        if found and found.dequantized:
            return found.dequantized()
    weights = (getattr(each, "weight", None) for each in module.modules()) if module is not None else ()
    weight: Any = next((each for each in weights if each is not None), None)
    if module is not None and kernels.is_kernel(module) and callable(weight):
        weight = weight().dequantize()
    if not isinstance(weight, Tensor):
        return None
    if _is_torchao(weight) and (dequantized := tensors.quantization_of(weight).dequantized):
        return dequantized()
    return weight.detach() if type(weight.data) is Tensor and weight.is_floating_point() else None


def _paired(
    float_model: nn.Module, quantized_model: nn.Module, origins: Mapping[str, Origin], example: Batch
) -> ModuleTreePair:
    if any(map(kernels.is_kernel, quantized_model.modules())):
        recorder = CallRecorder(quantized_copy(quantized_model), example)
        counterparts = _namesakes(float_model, recorder.model)
        reference, fusions = refolded(float_model, counterparts, example)
        return EagerPair(reference, counterparts, recorder, origins, fusions)

    # Any other model may be large, and so is only copied if it has to be refolded.
    counterparts, reference, fusions = _namesakes(float_model, quantized_model), float_model, {}
    for name, module in float_model.named_modules():
        counterpart = counterparts.get(name, nn.Identity())
        is_gone = isinstance(module, nn.modules.batchnorm._BatchNorm) and isinstance(counterpart, nn.Identity)
        if is_gone or (kernels.is_fused(counterpart) and not kernels.is_fused(module)):
            reference, fusions = refolded(float_model, counterparts, example)
            break
    reader = _DifferenceReader(_alike_in_effect(reference, counterparts, example))
    pairs = pair_layers(reader, reference, counterparts, origins, fusions)
    return ModuleTreePair(reference, quantized_model, pairs)


def _alike_in_effect(
    model: nn.Module, counterparts: Mapping[str, nn.Module], example: Batch
) -> set[nn.Module]:
    """The modules whose namesake has another class or a hook, but the same weights and the same output."""
    verdicts: dict[nn.Module, bool] = {}

    def compare(counterpart: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        def outputs(run: Any) -> list[Tensor]:
            batch = Batch(args, kwargs).cloned()
            with same_randomness(0):
                return list(float_outputs(run(*batch.args, **batch.kwargs)).values())

        with (
            evaluating(counterpart),
            ModelState(module, counterpart).restored([module, *counterpart.modules()]),
        ):
            want, got = outputs(module.forward), outputs(counterpart)
        is_alike = len(want) == len(got) and all(map(_is_equal, want, got))
        verdicts[module] = verdicts.get(module, True) and is_alike

    pairs = ((x, counterparts[name]) for name, x in model.named_modules() if name in counterparts)
    unlike = ((x, other) for x, other in pairs if _DifferenceReader().is_leaf(x) and _differs(x, other))
    if suspects := [(x, other) for x, other in unlike if _have_equal_weights(x, other)]:
        with contextlib.ExitStack() as stack, torch.no_grad(), as_called(0, example), evaluating(model):
            stack.enter_context(ModelState(model).restored(model.modules()))
            for module, other in suspects:
                stack.enter_context(
                    module.register_forward_pre_hook(partial(compare, other), with_kwargs=True)
                )
            call_model(model, example)
    return {module for module, is_alike in verdicts.items() if is_alike}


class _DifferenceReader(ModuleReader):
    """Takes a module for quantized if it differs from its namesake. What it does to its input is unknown."""

    includes_children = True
    weights = staticmethod(kernels.matrices)

    def __init__(self, unchanged: Collection[nn.Module] = ()) -> None:
        self._unchanged = unchanged

    def is_leaf(self, reference: nn.Module) -> bool:
        return kernels.is_fused(reference) or super().is_leaf(reference)

    def op(self, reference: nn.Module) -> str:
        return type(kernels.head_of(reference)).__name__.lower()

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        if not self.is_leaf(reference):
            return _of_bare_weights(reference, counterpart)
        if reference in self._unchanged or not _differs(reference, counterpart):
            return None
        matrices = kernels.matrices(reference)
        stored = _stored_weight(counterpart, *matrices.values()) if len(matrices) == 1 else None
        if not (stored and stored.weight):
            return Quantization(is_complete=False)
        sizes = {key: stored_bytes(x, None, 0) for key, x in matrices.items() if not stored.weight.quant_max}
        return replace(stored, input=None, is_complete=False, weight_names=list(matrices), sizes=sizes)


def _of_bare_weights(module: nn.Module, counterpart: nn.Module) -> Quantization | None:
    others = dict(counterpart.named_parameters(recurse=False))
    pairs = {name: (x, others[name]) for name, x in bare_weights(module).items() if name in others}
    if not (changed := {name: each for name, each in pairs.items() if not _is_equal(*each)}):
        return None
    known = {name: tensors.quantization_of(x).weight for name, (_, x) in changed.items() if _is_torchao(x)}
    sizes = {name: stored_bytes(changed[name][0], qparams, 0) for name, qparams in known.items()}
    return Quantization(is_complete=False, sizes=sizes)


def _differs(module: nn.Module, counterpart: nn.Module) -> bool:
    def hooks(each: nn.Module) -> tuple[int, int, bool]:
        return len(each._forward_pre_hooks), len(each._forward_hooks), "forward" in vars(each)

    if isinstance(counterpart, nn.Identity):
        return False  # It was folded into another layer, or does nothing in either model.
    is_alike = type(module) is type(counterpart) or all(map(kernels.is_fused, (module, counterpart)))
    if not is_alike or hooks(module) != hooks(counterpart):
        return True
    return not _have_equal_weights(module, counterpart)


def _have_equal_weights(module: nn.Module, counterpart: nn.Module) -> bool:
    return all(map(_is_equal, module.parameters(), counterpart.parameters()))


def _is_equal(a: Tensor, b: Tensor) -> bool:
    a = loaded(a) if isinstance(a, SpilledTensor) else a
    if type(a.data) is not type(b.data) or type(a.data) is not Tensor:
        return a is b
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if torch.equal(a, b := b.to(a.device)):
        return True
    has_precision = a.is_floating_point() and a.element_size() > 1
    return has_precision and torch.allclose(a, b, _ROUNDING_STEPS * max(torch.finfo(a.dtype).eps, 1e-6), 0)


def _stored_weight(counterpart: nn.Module, value: Tensor) -> Quantization | None:
    """None where the module holds bare integers, or rounds only as it runs."""
    weights = (getattr(each, "weight", None) for each in counterpart.modules())
    weight = next((each for each in weights if isinstance(each, Tensor) and each.shape == value.shape), None)
    if weight is None or _is_equal(value, weight):
        return None
    if _is_torchao(weight):
        return tensors.quantization_of(weight)
    if type(weight.data) is not Tensor or not weight.is_floating_point():
        return None
    # Only a module of another class, or with a hook, can rescale its own input.
    may_rescale = not isinstance(counterpart, nn.Linear) or type(counterpart).forward is not nn.Linear.forward
    may_rescale |= bool(counterpart._forward_pre_hooks)

    def dequantized() -> Tensor:
        stored = weight.detach().to(loaded(value))
        return without_input_factors(loaded(value), stored) if may_rescale else stored

    return Quantization(_qparams_of(weight.detach()), dequantized)


def _is_torchao(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("torchao")


def _qparams_of(weight: Tensor) -> QParams:
    """Guesses from the values: one scale for all leaves few distinct ones, whole steps apart."""
    levels = weight.float().unique()
    gaps = levels.diff()
    if len(gaps) and len(levels) < weight.numel():
        steps = gaps / gaps.min()
        if steps.sum() < 2**12 and ((steps - steps.round()).abs() < 0.05).all():
            bits = int(steps.round().sum()).bit_length()
            return QParams(f"int{bits}", quant_min=-(1 << bits - 1), quant_max=max(1, (1 << bits - 1) - 1))
    return QParams("custom", "per-channel")
