"""Runs a version of a model, or one side of a model pair, and shows each layer's output on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import Tensor, fx, nn
from torch.fx import Node

from qdqlint.report.module_names import joined
from qdqlint.worker.compare.model_pair import Call, ModelPair, PassHook
from qdqlint.worker.compare.tensors import Batch, as_float
from qdqlint.worker.flows.graphs import ops
from qdqlint.worker.flows.graphs.graph import input_values
from qdqlint.worker.history.digests import (
    Digest,
    Member,
    differing,
    digest_of,
    is_inner_quantizer,
    is_setting,
    state_digest,
)
from qdqlint.worker.history.versions import Passthrough, Version

_MODE_ARGUMENTS = ("train", "training")


@dataclass(frozen=True)
class LayerCall:
    """One call of a module that calls no other, or of one op of a graph."""

    layer: str
    op: str = ""
    is_module: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence[Tensor] = ()


Visit = Callable[[LayerCall, Tensor], Tensor]
"""Sees a call's output, and returns the one to go on with."""


class ModelStage(Protocol):
    """A model at one point of its history. Every run starts from the same state."""

    def run(self, batch: Batch, visit: Visit | None = None) -> Any: ...


@dataclass(frozen=True)
class Mode:
    """Which parts of a model run as in training."""

    modules: frozenset[str]
    in_graphs: bool
    """Whether graphs keep the mode that was traced into their ops. Else those run as in eval mode."""


@dataclass(frozen=True)
class VersionStage:
    """A version in a mode."""

    version: Version
    mode: Mode

    def run(self, batch: Batch, visit: Visit | None = None) -> Any:
        return _call(partial(self.module, visit), batch)

    def module(self, visit: Visit | None = None) -> nn.Module:
        model = self.version.module()
        watcher = _LeafWatcher(visit) if visit else None
        for name, module in model.named_modules():
            vars(module)["training"] = name in self.mode.modules
            if isinstance(module, fx.GraphModule):  # Its class has the code of a later version.
                for method in ("train", "eval"):  # Those of an exported model raise, or change its graph.
                    vars(module).pop(method, None)
                vars(module)["forward"] = _GraphRunner(module, name, self.mode, watcher).forward
            elif watcher and not isinstance(module, Passthrough) and not is_inner_quantizer(name, module):
                watcher.watch(name, module)
        return model

    def run_and_state(self, batch: Batch) -> tuple[Any, list[Member]]:
        """The output, and the buffers and attributes that the call has changed."""
        made: list[tuple[nn.Module, Digest]] = []

        def make() -> nn.Module:
            made[:] = [(model := self.module(), state_digest(model))]
            return model

        output = _call(make, batch)
        ((model, before),) = made
        return output, differing(before, state_digest(model))

    def state(self, batch: Batch) -> list[Member]:
        """What a call changes in the model."""
        model = self.module()
        before = digest_of(model, with_observers=True)
        _call(lambda: model, batch)
        return differing(before, digest_of(model, with_observers=True))


def _call(make: Callable[[], nn.Module], batch: Batch) -> Any:
    model = make()
    with contextlib.suppress(RuntimeError):  # The script may have cast or moved the model since.
        return batch.cloned().given_to(model)
    model = make()
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)

    def fitted(tensor: Tensor) -> Tensor:
        tensor = as_float(tensor)
        if weight is None:
            return tensor.cpu()
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    return batch.cloned().mapped(fitted).given_to(model)


class _LeafWatcher:
    """Visits the calls of modules inside which nothing else was visited."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._visits = 0
        self._visits_at_entry: list[int] = []

    def watch(self, name: str, module: nn.Module) -> None:
        nn.Module.register_forward_pre_hook(module, self._enter)
        nn.Module.register_forward_hook(module, partial(self._leave, name))

    def visit(self, call: LayerCall, output: Any) -> Any:
        self._visits += 1
        if type(output) is tuple and output and isinstance(output[0], Tensor):
            return self._visit(call, output[0]), *output[1:]
        return self._visit(call, output) if isinstance(output, Tensor) else output

    def _enter(self, *_: Any) -> None:
        self._visits_at_entry.append(self._visits)

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if self._visits_at_entry.pop() != self._visits:
            return output
        settings = {key: each for key, each in vars(module).items() if key[0] != "_" and is_setting(each)}
        return self.visit(LayerCall(name, module._get_name(), True, settings, Batch(args).tensors), output)


class _GraphRunner(fx.Interpreter):
    """Takes the place of the `forward` of a graph module."""

    def __init__(self, module: fx.GraphModule, path: str, mode: Mode, watcher: _LeafWatcher | None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._path, self._mode, self._watcher = path, mode, watcher
        self._layers = _layers_by_node(self.graph) if watcher else {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = getattr(self.graph._codegen, "pytree_info", None)
        return self.run(initial_env=input_values(list(self.graph.nodes), signature, Batch(args, kwargs)))

    def run_node(self, n: Node) -> Any:
        if n.op == "call_module" and n.target == "_guards_fn":  # A model pair checks no shapes either.
            return None
        if n.op not in ("call_function", "call_method"):
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        names = [each.name for each in getattr(getattr(n.target, "_schema", None), "arguments", ())]
        named = dict(zip(names, args, strict=False)) | kwargs
        # A norm without running statistics has only the one mode.
        if not self._mode.in_graphs and named.get("running_mean", True) is not None:
            off = {name: False for name in _MODE_ARGUMENTS if named.get(name) is True}
            args = (
                *(off.get(name, each) for name, each in zip(names, args, strict=False)),
                *args[len(names) :],
            )
            kwargs, named = {name: off.get(name, each) for name, each in kwargs.items()}, named | off
        output = getattr(self, n.op)(n.target, args, kwargs)
        if not self._watcher or n not in self._layers:
            return output
        settings = {name: each for name, each in named.items() if is_setting(each)}
        layer, op = joined(self._path, self._layers[n]), ops.name(n) or str(n.target)
        return self._watcher.visit(LayerCall(layer, op, False, settings, Batch(args, kwargs).tensors), output)


def _layers_by_node(graph: fx.Graph) -> dict[Node, str]:
    """For the nodes that depend on the model's inputs. Rounding goes by the layer before it."""
    layers: dict[Node, str] = {}
    for node in graph.nodes:
        before = [layers[each] for each in node.all_input_nodes if each in layers]
        if node.op == "placeholder":
            layers[node] = ""
        elif before and node.op == "call_module" and "activation_post_process" not in str(node.target):
            layers[node] = str(node.target)
        elif before:
            # A pass that replaces an op loses its module, but still reads that module's tensors.
            owners = (str(x.target).rpartition(".")[0] for x in node.all_input_nodes if x.op == "get_attr")
            modules = (path for path, _ in ops.module_stack(node)[-1:])
            op = ops.name(node) or str(node.target)
            others = before if node.op != "call_function" or "quantize" in op else [op]
            layers[node] = next(filter(None, (*owners, *modules, *others)), "")
    return layers


@dataclass(frozen=True, eq=False)
class PairStage:
    """The converted model as its flow runs it, with or without rounding."""

    models: ModelPair
    rounds: bool

    def run(self, batch: Batch, visit: Visit | None = None) -> Any:
        hook = _VisitingHook(self.models, visit) if visit else PassHook()
        if not self.rounds:
            return self.models.run_float(batch, hook)

        def record(layer: int, output: Tensor) -> None:
            if visit:
                visit(LayerCall(self.models.layers[layer].fqn), output)

        return self.models.run_quantized(batch, record)


@dataclass(frozen=True)
class _VisitingHook(PassHook):
    models: ModelPair
    visit: Visit

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        return self.visit(LayerCall(self.models.layers[layer].fqn), output)
