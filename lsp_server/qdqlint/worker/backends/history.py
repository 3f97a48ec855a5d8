"""The stages before ExecuTorch, kept from `prepare_pt2e` and `convert_pt2e` in case a lowering follows."""

from __future__ import annotations

import dataclasses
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
from qdqlint.worker.backends.trail import Step
from qdqlint.worker.capture.patching import when_imported, wrap, wrap_if_present
from qdqlint.worker.capture.sidetable import SideTable
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.exports import Export, export_behind


@dataclass(frozen=True)
class History:
    steps: dict[StageName, Step]
    export: Export
    trained: bool = False

    def likeness(self, program: Program) -> int:
        """Above 0 if `program` holds the converted model. Its scales outlast copies, files and passes."""
        if scales := _scales(self._converted):
            return len(scales) + 1 if scales <= _scales(program) else 0
        return int(self._is_alike(program) and _is_quantized(program) == _is_quantized(self._converted))

    def has_float(self, program: Program) -> bool:
        return _is_quantized(self._converted) and not _is_quantized(program) and self._is_alike(program)

    @property
    def _converted(self) -> Program:
        return self.steps["quantized"].program

    def _is_alike(self, program: Program) -> bool:
        own = self.steps.get("float", self.steps["quantized"]).program
        return _weight_shapes(own) == _weight_shapes(program) and _modules(program) <= _modules(own)


_histories: SideTable[History] = SideTable(copied=lambda history: history)
_on_annotated: list[Callable[[fx.GraphModule], None]] = []


def history_of(converted: object) -> History | None:
    history = _histories.get(converted)
    return history if history and "quantized" in history.steps else None


def install() -> None:
    when_imported("torchao.quantization.pt2e.quantize_pt2e", _wrap_entry_points)


def _wrap_entry_points(module: ModuleType) -> None:
    wrap(module, "prepare_pt2e", partial(_preparing, False))
    wrap(module, "prepare_qat_pt2e", partial(_preparing, True))
    wrap(module, "convert_pt2e", _converting)
    wrap_if_present(module, "prepare", _inserting_observers)


def _preparing(trained: bool, real: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    listener = capture.listener()
    if not listener or not isinstance(model, fx.GraphModule):
        return real(model, *args, **kwargs)
    history = History({}, export_behind(model), trained)

    def keep(name: StageName, module: fx.GraphModule) -> None:
        if name not in history.steps:  # The bodies of loops are prepared after the model's own graph.
            with listener.guarded():
                history.steps[name] = Step(Program.of_module(module), user_location())

    keep("float", model)
    _on_annotated.append(partial(keep, "transformed"))
    try:
        prepared = real(model, *args, **kwargs)
    finally:
        _on_annotated.pop()
    _histories[prepared] = history
    return prepared


def _inserting_observers(real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if _on_annotated:
        _on_annotated[-1](model)
    return real(model, *args, **kwargs)


def _converting(real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    converted = real(model, *args, **kwargs)
    if (listener := capture.listener()) and isinstance(converted, fx.GraphModule):
        with listener.guarded():
            program = Program.of_module(converted)
            step = Step(
                program.with_own_weights() if "executorch.exir" in sys.modules else program, user_location()
            )
            history = _histories.get(model) or History({}, export_behind(converted))
            _histories[converted] = dataclasses.replace(history, steps=history.steps | {"quantized": step})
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
