"""Code for the `QConfig` of `torch.ao.quantization`, which the eager and the FX dialect share."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field, replace

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import Code, Definition
from qdqlint.fixes.dialects.arguments import own_value
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument
from qdqlint.report import QParams
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import inline, primary
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

LIBRARY = "torch.ao.quantization"
PER_TENSOR = "per-tensor"
OBSERVERS = {
    "min-max": "MinMaxObserver",
    "histogram": "HistogramObserver",
    "moving average": "MovingAverageMinMaxObserver",
    "percentile": "PercentileObserver",
}
_PER_CHANNEL = {
    "min-max": "PerChannelMinMaxObserver",
    "moving average": "MovingAveragePerChannelMinMaxObserver",
}
_FIELDS = ("activation", "weight")
_HAS_ONE_SCALE = re.compile("conv_?transpose|prelu")
_FULL_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}


def add_per_tensor_exceptions(change: ConfigChange) -> None:
    """For the layers on which torch fails under a default of per-channel weights."""
    if "per-channel" not in change.everywhere:
        return
    changed = {layer.override for layer in change.conversion.takers("per-channel")}
    swaps = {layer.fqn: (layer, keys) for layer, keys in change.swaps}
    for layer in change.followers:
        if _HAS_ONE_SCALE.search(layer.op) and layer.quantized and layer.override in changed:
            _, keys = swaps.get(layer.fqn, (layer, ()))
            swaps[layer.fqn] = layer, (PER_TENSOR, *keys)
    change.swaps = list(swaps.values())


def named(name: str) -> Code:
    return Code.imported(LIBRARY, name)


@dataclass(frozen=True)
class QConfig:
    """The expression for a qconfig: `base`, with other observers in some of its fields."""

    base: Code
    observers: dict[str, Code] = field(default_factory=dict)
    constructor: Code = field(default_factory=lambda: named("QConfig"))
    """It takes the place of `base` once both observers are known."""

    @staticmethod
    def parse(source: Source, expression: ast.expr) -> QConfig:
        """Takes a constructor's call or an earlier fix apart, so that a new fix replaces its observers."""
        whole = QConfig(Code(primary(source, expression)))
        if not isinstance(expression, ast.Call) or unpacks(expression):
            return whole
        given = {name: argument(expression, position, name) for position, name in enumerate(_FIELDS)}
        observers = {name: Code(inline(source, each)) for name, each in given.items() if each}
        match expression.func:
            case ast.Attribute(base, "_replace"):
                return QConfig.parse(source, base).having(**observers)
            case ast.Name("QConfig") | ast.Attribute(_, "QConfig"):
                return QConfig(whole.base, observers, Code(inline(source, expression.func)))
        return whole

    def having(self, **observers: Code) -> QConfig:
        return replace(self, observers=self.observers | observers)

    def with_weights(self, key: str, is_qat: bool) -> QConfig:
        """`key` is "per-channel" or `PER_TENSOR`."""
        kind = "fake_quant" if is_qat else "observer"
        return self.having(weight=named(f"default_{'per_channel_' * (key != PER_TENSOR)}weight_{kind}"))

    def with_reduced_range(self, activation: QParams | None) -> QConfig:
        """`activation` describes the observer that it has now, if that is a plain one."""
        if "activation" in self.observers:
            observer = self.observers["activation"]
        elif activation and activation.observer in ("min-max", "histogram") and not activation.symmetric:
            observer = named(OBSERVERS[activation.observer])
        else:
            observer = self.base.inside("", ".activation")
        reduced = ".with_args(reduce_range=True)"
        return self.having(activation=observer.inside("", "" if observer.text.endswith(reduced) else reduced))

    @property
    def code(self) -> Code:
        fields = Code.join(", ", (code.inside(f"{name}=") for name, code in sorted(self.observers.items())))
        if len(self.observers) == len(_FIELDS):
            return Code.join("(", [self.constructor, fields]).inside("", ")")
        return Code.join("._replace(", [self.base, fields]).inside("", ")") if self.observers else self.base


def where_written(change: ConfigChange, file: EditableFile, given: ast.expr) -> ast.expr:
    """The `QConfig(...)` behind a variable that serves nothing else, or else `given` itself."""
    made = own_value(change, file, given)
    return made if isinstance(made, ast.Call) and callee(made) == "QConfig" else given


def observer_for(qparams: QParams) -> Code:
    per_channel = qparams.granularity == "per-channel"
    name = (_PER_CHANNEL if per_channel else OBSERVERS).get(qparams.observer or "")
    if name is None or qparams.dtype not in _FULL_RANGES:
        raise NotEditableError(f"{qparams.label} with a {qparams.observer} has to be written by hand")
    arguments = ["dtype=torch.qint8"] * (qparams.dtype == "int8")
    if qparams.symmetric:
        arguments.append(f"qscheme=torch.per_{'channel' if per_channel else 'tensor'}_symmetric")
    if (qparams.quant_min, qparams.quant_max) != _FULL_RANGES[qparams.dtype]:
        arguments.append(f"quant_min={qparams.quant_min}, quant_max={qparams.quant_max}")
    code = Code(name, (percentile_observer(LIBRARY),)) if qparams.observer == "percentile" else named(name)
    text = ", ".join(arguments)
    return code.inside("", f".with_args({text})", *[Import("torch")] * ("torch." in text)) if text else code


def percentile_observer(observers: str) -> Definition:
    return Definition(
        "PercentileObserver",
        '''\
class PercentileObserver(MinMaxObserver):
    """Ignores the smallest and the largest 0.1% of each batch's values."""

    def forward(self, x):
        values, tail = x.detach().flatten(), x.numel() // 1000 + 1
        super().forward(torch.stack([values.topk(tail, largest=end).values[-1] for end in (False, True)]))
        return x''',
        (Import("torch"), Import(observers, "MinMaxObserver")),
    )
