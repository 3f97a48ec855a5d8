"""The expression for a `QConfig`: the user's own, with the observers of some candidates."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from qdqlint.fixes.custom import custom_config
from qdqlint.fixes.plan import Keys
from qdqlint.fixes.pt2e.definitions import percentile_observer
from qdqlint.fixes.workspace import Code, NotEditableError
from qdqlint.report import Layer, QParams
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.source.edits import Import
from qdqlint.source.layout import inline, primary
from qdqlint.source.text import Source

LIBRARY = "torch.ao.quantization"
_OBSERVERS = {
    "min-max": "MinMaxObserver",
    "histogram": "HistogramObserver",
    "moving average": "MovingAverageMinMaxObserver",
    "percentile": "PercentileObserver",
}
_PER_CHANNEL = {
    "min-max": "PerChannelMinMaxObserver",
    "moving average": "MovingAveragePerChannelMinMaxObserver",
}
_FULL_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}


def _named(name: str) -> Code:
    return Code(name, (Import(LIBRARY, name),))


@dataclass(frozen=True)
class QConfig:
    base: Code
    observers: dict[str, Code] = field(default_factory=dict)
    """By the field of `base` that each replaces."""

    @staticmethod
    def parse(source: Source, expression: ast.expr) -> QConfig:
        """Takes an earlier swap apart, so that a new one replaces it."""
        match expression:
            case ast.Call(ast.Attribute(base, "_replace"), [], keywords) if all(
                each.arg for each in keywords
            ):
                observers = {str(each.arg): Code(inline(source, each.value)) for each in keywords}
                return QConfig(QConfig.parse(source, base).code, observers)
        return QConfig(Code(primary(source, expression)))

    @property
    def code(self) -> Code:
        if not self.observers:
            return self.base
        arguments = ", ".join(f"{name}={code.text}" for name, code in sorted(self.observers.items()))
        needs = [need for code in self.observers.values() for need in code.needs]
        if len(self.observers) == 2:
            return Code(f"QConfig({arguments})", (Import(LIBRARY, "QConfig"), *needs))
        return self.base.inside("", f"._replace({arguments})", *needs)

    def having(self, **observers: Code) -> QConfig:
        return QConfig(self.base, self.observers | observers)


def needs_a_base(keys: Keys) -> bool:
    return not any(key in (FLOAT, "dynamic", "float16") or key.startswith((CUSTOM, "multi:")) for key in keys)


def changed(
    qconfig: QConfig, keys: Keys, layers: Sequence[Layer], is_qat: bool, candidates: str | None, path: str
) -> Code:
    """`layers` have the candidates, `candidates` is the setting, and `path` the file that gets the code."""
    activation: QParams | None = None
    for key in keys:
        found = next(filter(None, (layer.candidate(key) for layer in layers)), None)
        if key == FLOAT:
            return Code("None")
        if key.startswith(CUSTOM):
            qconfig = QConfig(custom_config(key, candidates, path))
        elif key == "dynamic":
            qconfig = QConfig(_named("per_channel_dynamic_qconfig"))
        elif key == "float16":
            qconfig = QConfig(_named("float16_dynamic_qconfig"))
        elif key == "per-channel":
            kind = "fake_quant" if is_qat else "observer"
            qconfig = qconfig.having(weight=_named(f"default_per_channel_weight_{kind}"))
        elif key.startswith("multi:") and found:
            qconfig = _described(qconfig, found.weight, found.activation)
        elif found and found.activation and key != "default":
            change = {"observer": key} if key in _OBSERVERS else {"symmetric": key == "symmetric"}
            activation = dataclasses.replace(activation or found.activation, **change)
            qconfig = qconfig.having(activation=_observer(activation))
        elif key != "default":
            raise NotEditableError(f"a QConfig has no way to say {key}")
    return qconfig.code


def _described(qconfig: QConfig, weight: QParams | None, activation: QParams | None) -> QConfig:
    if activation is None:
        if not weight or weight.dtype != "float16":
            raise NotEditableError("this qconfig of the QConfigMultiMapping has to be copied by hand")
        return QConfig(_named("float16_dynamic_qconfig"))
    return qconfig.having(
        activation=_named("default_dynamic_quant_observer") if activation.dynamic else _observer(activation),
        weight=_observer(weight) if weight else _named("default_weight_observer"),
    )


def _observer(qparams: QParams) -> Code:
    per_channel = qparams.granularity == "per-channel"
    name = (_PER_CHANNEL if per_channel else _OBSERVERS).get(qparams.observer or "")
    if name is None or qparams.dtype not in _FULL_RANGES:
        raise NotEditableError(f"{qparams.label} with a {qparams.observer} has to be written by hand")
    arguments = ["dtype=torch.qint8"] * (qparams.dtype == "int8")
    if qparams.symmetric:
        arguments.append(f"qscheme=torch.per_{'channel' if per_channel else 'tensor'}_symmetric")
    if (qparams.quant_min, qparams.quant_max) != _FULL_RANGES[qparams.dtype]:
        arguments.append(f"quant_min={qparams.quant_min}, quant_max={qparams.quant_max}")
    code = Code(name, (percentile_observer(LIBRARY),)) if qparams.observer == "percentile" else _named(name)
    text = ", ".join(arguments)
    return code.inside("", f".with_args({text})", *[Import("torch")] * ("torch." in text)) if text else code
