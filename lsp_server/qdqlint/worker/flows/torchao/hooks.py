"""Wraps `quantize_`, and describes torchao to the in-place adapter."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from qdqlint.report import Calibration, Conversion, Location
from qdqlint.report.repairs import ACTIVATION_RANGES, REPAIRS, Repairs
from qdqlint.worker import capture
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.capture.patching import call_around, has
from qdqlint.worker.compare.fake_quant import stored_bytes
from qdqlint.worker.flows.config_history import recording_construction
from qdqlint.worker.flows.in_place.entry_points import record_early_batches, wrap_entry_point
from qdqlint.worker.flows.in_place.filters import reads_name
from qdqlint.worker.flows.in_place.layers import Quantization, matrices
from qdqlint.worker.flows.in_place.library import InPlaceLibrary
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, QuantizeCall
from qdqlint.worker.flows.in_place.shared_copies import shared_copy
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot, float_state
from qdqlint.worker.flows.torchao import tensors
from qdqlint.worker.flows.torchao.candidates import candidates_for, spelling_of
from qdqlint.worker.flows.torchao.overrides import overrides_of, why_unselected
from qdqlint.worker.flows.wrapping import wrap_optional

_RESCALED = "Weights and inputs are rescaled inside the layers; they are compared with that scaling undone."
_LOADED = "the model is quantized as it loads; load it in float and call `quantize_`"
_SPARED = "transformers keeps {} in float by default."


def wrap_quantize(library: ModuleType) -> None:
    if has(library, "_is_linear"):
        wrap_entry_point(library, "quantize_", Torchao())
    classes = (each for each in vars(library).values() if isinstance(each, type))
    for config in {each for each in classes if each.__name__.endswith("Config")}:
        wrap_optional(config, "__post_init__", recording_construction)


@dataclass(frozen=True)
class _Trained:
    """The fake-quantized module that QAT trained, as a fact about the one that took its place."""

    module: nn.Module


class Torchao(InPlaceLibrary):
    """`quantize_` gives modules tensor subclasses as parameters. QAT and AWQ swap modules first."""

    flow = "torchao"
    function = "quantize_"
    why_container = (
        "a rule selects only the module that it names, not the layers inside; add `\\..*` in a regex"
    )
    why_spared = "transformers keeps it in float unless `modules_to_not_convert` is given"
    candidates = staticmethod(candidates_for)
    spelling = staticmethod(spelling_of)
    why_unselected = staticmethod(why_unselected)

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        return False

    def overrides(self, model: nn.Module, arguments: Any, location: Location | None) -> list[ModuleOverride]:
        is_linear, chooser = sys.modules["torchao.quantization.quant_api"]._is_linear, arguments["filter_fn"]
        is_filtered = chooser not in (None, is_linear)
        offered = {name for name, module in model.named_modules() if not is_filtered and is_linear(module)}
        if not hasattr(arguments["config"], "fqn_to_config"):
            offered = _outermost(offered)
        if is_filtered:
            arguments["filter_fn"] = partial(call_around, _choosing, chooser, offered)
        return overrides_of(arguments["config"], location, offered, is_filtered, by_name=reads_name(chooser))

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        swaps = snapshot.follow_swaps()
        if _is_preparation(arguments["config"]) or any(_is_fake_quantized(after) for _, after in swaps):
            record_early_batches(arguments["model"])
            return False
        call.dialect, call.changed = "quantize_", snapshot.keep_changes()
        if any("Observed" in type(before.module).__name__ for before, _ in swaps):
            call.dialect = "rescaling"
        for before, after in swaps:
            if _is_fake_quantized(before.module):
                call.dialect = "qat"
                capture.state().remember(after, _Trained(before.as_it_was()))
            elif trained := capture.state().fact(before.module, _Trained):
                capture.state().remember(after, trained)
        # Swaps alone take fake quantization out, and a config may follow.
        return bool(call.changed) or not swaps

    def quantization(self, reference: nn.Module, counterpart: nn.Module) -> Quantization | None:
        state = float_state(counterpart)
        stored = {key: each for key, each in matrices(counterpart).items() if key in state.parameters}
        if not stored:
            return Quantization(is_complete=False) if state.is_replaced else None
        found = {key: tensors.quantization_of(each) for key, each in stored.items()}
        sizes = {key: stored_bytes(matrices(reference)[key], each.weight, 0) for key, each in found.items()}
        key, first = next(iter(found.items()))
        inputs = None if isinstance(reference, nn.Embedding) else first.input
        is_complete = first.is_complete and state.parameters.keys() <= {key, "bias"}
        bias = counterpart._parameters.get("bias") if "bias" in state.parameters else None
        return replace(
            first, input=inputs, is_complete=is_complete, weight_names=[key], bias=bias, sizes=sizes
        )

    def fake_quantized(self, root: nn.Module) -> nn.Module | None:
        trained = {x: fact.module for x in root.modules() if (fact := capture.state().fact(x, _Trained))}
        return shared_copy(root, trained.get) if trained else None

    def repairs(self, calls: Sequence[QuantizeCall]) -> Collection[str]:
        is_plain = all(call.dialect == "quantize_" for call in calls)
        return set(REPAIRS) - {ACTIVATION_RANGES} if is_plain else ()

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        last, is_rescaled = calls[-1], any(call.dialect == "rescaling" for call in calls)
        spared = (x.fqn for x in conversion.layers if x.module in last.spared and x.op == "linear")
        notes = [_RESCALED] * is_rescaled + list(map(_SPARED.format, spared))
        calibration = Calibration(batches.count, batches.samples, len(last.changed)) if is_rescaled else None
        repairs = Repairs(limit=_LOADED) if last.dialect == "transformers" else conversion.repairs
        notes += conversion.notes
        return replace(conversion, calibration=calibration, notes=tuple(notes), repairs=repairs)


def _choosing(chooser: Callable[..., Any], chosen: set[str], module: nn.Module, name: str) -> Any:
    if answer := chooser(module, name):
        chosen.add(name)
    return answer


def _is_preparation(config: Any) -> bool:
    configs = config.fqn_to_config.values() if hasattr(config, "fqn_to_config") else [config]
    steps = [getattr(each, "step", "") for each in configs]
    return any(str(getattr(step, "value", step)).startswith("prepare") for step in steps)


def _is_fake_quantized(module: nn.Module) -> bool:
    return "FakeQuantized" in type(module).__name__


def _outermost(names: set[str]) -> set[str]:
    """With a plain config, `quantize_` does not look inside a layer that it takes."""

    def holders(name: str) -> Iterator[str]:
        while name:
            yield (name := name.rpartition(".")[0])

    return {name for name in names if names.isdisjoint(holders(name))}
