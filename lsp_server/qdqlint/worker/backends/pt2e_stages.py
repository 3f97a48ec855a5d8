"""The stages before ExecuTorch, kept from `prepare_pt2e` and `convert_pt2e` in case a lowering follows."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from qdqlint.report.lowering import StageName
from qdqlint.worker import capture
from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.program import Program
from qdqlint.worker.capture.patching import when_imported, wrap_if_present
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export, export_behind


@dataclass(frozen=True)
class PT2EStages:
    """The `float`, `transformed` and `quantized` graphs of one model, kept as a fact about it."""

    stages: dict[StageName, Program]
    export: Export
    trained: bool = False

    def match_score(self, program: Program) -> int:
        """Above 0 if `program` holds the converted model. Its scales outlast copies, files and passes."""
        converted = self.stages["quantized"]
        if scales := _scales(converted):
            return len(scales) + 1 if scales <= _scales(program) else 0
        return int(self._is_alike(program) and _is_quantized(program) == _is_quantized(converted))

    def has_float(self, program: Program) -> bool:
        """Whether `program` holds this model as it was before the conversion."""
        lacks_rounding = _is_quantized(self.stages["quantized"]) and not _is_quantized(program)
        return lacks_rounding and self._is_alike(program)

    def _is_alike(self, program: Program) -> bool:
        own = self.stages.get("float", self.stages["quantized"])
        return _weight_shapes(own) == _weight_shapes(program) and _modules(program) <= _modules(own)


class _OpenPreparations(list[Callable[[fx.GraphModule], None]]):
    """For each `prepare_pt2e` that has not returned yet, what keeps its annotated graph."""


def pt2e_stages_of(converted: object) -> PT2EStages | None:
    pt2e = capture.state().fact(converted, PT2EStages)
    return pt2e if pt2e and "quantized" in pt2e.stages else None


def install() -> None:
    when_imported("torchao.quantization.pt2e.quantize_pt2e", _wrap_entry_points)


def _wrap_entry_points(module: ModuleType) -> None:
    capture.wrap_in_run(module, "prepare_pt2e", partial(_preparing, False))
    capture.wrap_in_run(module, "prepare_qat_pt2e", partial(_preparing, True))
    capture.wrap_in_run(module, "convert_pt2e", _converting)
    wrap_if_present(module, "prepare", _inserting_observers)


def _preparing(
    trained: bool,
    listener: capture.Listener,
    real: Callable[..., Any],
    /,
    model: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(model, fx.GraphModule):
        return real(model, *args, **kwargs)
    pt2e = PT2EStages({}, export_behind(model), trained)

    def keep(name: StageName, module: fx.GraphModule) -> None:
        if name not in pt2e.stages:  # The bodies of loops are prepared after the model's own graph.
            with listener.guarded():
                pt2e.stages[name] = Program.of_module(module, user_location())

    keep("float", model)
    preparations = capture.state().part(_OpenPreparations)
    preparations.append(partial(keep, "transformed"))
    try:
        prepared = real(model, *args, **kwargs)
    finally:
        preparations.pop()
    capture.state().remember(prepared, pt2e)
    return prepared


def _inserting_observers(real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if preparations := capture.state().part(_OpenPreparations):
        preparations[-1](model)
    return real(model, *args, **kwargs)


def _converting(
    listener: capture.Listener, real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    converted = real(model, *args, **kwargs)
    if isinstance(converted, fx.GraphModule):
        with listener.guarded():
            program = Program.of_module(converted, user_location())
            program = program.with_own_weights() if "executorch.exir" in sys.modules else program
            pt2e = capture.state().fact(model, PT2EStages) or PT2EStages({}, export_behind(converted))
            stages: dict[StageName, Program] = {**pt2e.stages, "quantized": program}
            capture.state().remember(converted, PT2EStages(stages, pt2e.export, pt2e.trained))
    return converted


def _is_quantized(program: Program) -> bool:
    return any(map(nodes.is_dequantize, program.calls))


def _scales(program: Program) -> set[float]:
    given = (argument for node in filter(nodes.is_dequantize, program.calls) for argument in node.args[1:2])
    scales = (program.attributes.get(each) if isinstance(each, Node) else each for each in given)
    return {
        float(in_float64(each).sum() if isinstance(each, Tensor) else each)
        for each in scales
        if isinstance(each, Tensor | float)
    }


def _weight_shapes(program: Program) -> Counter[tuple[int, ...]]:
    read = (value for node, value in program.attributes.items() if node.users and isinstance(value, Tensor))
    return Counter(tuple(value.shape) for value in read if value.dim() > 1)


def _modules(program: Program) -> set[str]:
    return {path for node in program.calls for path, _ in ops.module_stack(node) if path}
