"""The expression for a `QuantizationConfig`: the user's own, changed by some candidates."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.code import Code, Definition, Need
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.qconfig import percentile_observer
from qdqlint.fixes.syntax import is_call_of
from qdqlint.report.backend_limits import INT8_WEIGHTS
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import CUSTOM
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import Import
from qdqlint.source.text import Source


@dataclass(frozen=True)
class Factory:
    """A library function that makes configs, and the arguments by which it offers some candidates itself."""

    name: Import
    parameters: tuple[str, ...]
    switches: dict[str, dict[str, int]]


_WEIGHT_RANGES = {
    **{f"int{bits}-weights": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (4, 5, 6)},
    INT8_WEIGHTS: (-127, 127),
}
DEFAULT_ARGUMENTS = {("weight_qmin", "-127"), ("weight_qmax", "127")}
"""These need not be written."""
_SYMMETRIC = ("is_per_channel", "is_qat", "is_dynamic", "act_qmin", "act_qmax", "weight_qmin", "weight_qmax")
_SYMMETRIC_SWITCHES: dict[str, dict[str, int]] = {
    **{
        key: {"is_per_channel": True, "weight_qmin": low, "weight_qmax": high}
        for key, (low, high) in _WEIGHT_RANGES.items()
    },
    "per-channel": {"is_per_channel": True},
    "per-tensor": {"is_per_channel": False},
    "dynamic": {"is_per_channel": True, "is_dynamic": True},
}
XNNPACK = "executorch.backends.xnnpack.quantizer.xnnpack_quantizer"
X86 = "torchao.quantization.pt2e.quantizer.x86_inductor_quantizer"
ARM_A8W8 = Import("executorch.backends.arm.quantizer", "get_symmetric_quantization_config")
ARM_A16W8 = Import("executorch.backends.arm.quantizer", "get_symmetric_a16w8_quantization_config")
_XNNPACK_INT8 = Import(XNNPACK, "get_symmetric_quantization_config")
_X86_INT8 = Import(X86, "get_default_x86_inductor_quantization_config")
_FACTORIES = {
    "xnnpack": [Factory(_XNNPACK_INT8, _SYMMETRIC, _SYMMETRIC_SWITCHES)],
    "arm": [
        Factory(ARM_A8W8, (*_SYMMETRIC, "eps"), _SYMMETRIC_SWITCHES),
        Factory(ARM_A16W8, (*_SYMMETRIC[:3], *_SYMMETRIC[5:], "epsilon"), _SYMMETRIC_SWITCHES),
    ],
    "x86": [Factory(_X86_INT8, ("is_qat", "is_dynamic", "reduce_range"), {"dynamic": {"is_dynamic": True}})],
}

_OBSERVERS = "torchao.quantization.pt2e"
_WITH_WEIGHTS = Definition(
    "with_weights",
    """\
def with_weights(config, observer, **changes):
    spec = dataclasses.replace(config.weight, observer_or_fake_quant_ctr=observer, **changes)
    return dataclasses.replace(config, weight=spec)""",
    (Import("dataclasses"),),
)
_WITH_ACTIVATIONS = Definition(
    "with_activations",
    """\
def with_activations(config, observer=None, **changes):
    observer = observer or config.input_activation.observer_or_fake_quant_ctr
    spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer, **changes)
    output = None if spec.is_dynamic else spec
    return dataclasses.replace(config, input_activation=spec, output_activation=output)""",
    (Import("dataclasses"),),
)

_Step = tuple[Definition, Code]
"""A helper that changes a config, and its arguments after the config."""


def _step(helper: Definition, arguments: str, *needs: Need) -> _Step:
    """Without `needs`, an observer that comes first is imported from torchao."""
    observer = re.match(r"\w+Observer", arguments)
    needs = needs or ((Import(_OBSERVERS, observer[0]),) if observer else ())
    return helper, Code(arguments, (*needs, *[Import("torch")] * ("torch." in arguments)))


_PER_CHANNEL = (
    "PerChannelMinMaxObserver.with_args(eps=2**-12), qscheme=torch.per_channel_symmetric, ch_axis=0"
)
_STEPS = {
    "per-channel": _step(_WITH_WEIGHTS, _PER_CHANNEL),
    **{
        key: _step(_WITH_WEIGHTS, f"{_PER_CHANNEL}, quant_min={low}, quant_max={high}")
        for key, (low, high) in _WEIGHT_RANGES.items()
    },
    "per-tensor": _step(
        _WITH_WEIGHTS, "MinMaxObserver.with_args(eps=2**-12), qscheme=torch.per_tensor_symmetric"
    ),
    "dynamic": _step(
        _WITH_ACTIVATIONS, "PlaceholderObserver, is_dynamic=True, qscheme=torch.per_tensor_affine"
    ),
    "int4-groups": _step(
        _WITH_WEIGHTS,
        "AffineQuantizedMinMaxObserver.with_args(target_dtype=torch.int8, "
        "mapping_type=MappingType.SYMMETRIC, granularity=PerGroup(32)), "
        "qscheme=None, quant_min=-8, quant_max=7",
        Import(f"{_OBSERVERS}._affine_quantization", "AffineQuantizedMinMaxObserver"),
        Import(_OBSERVERS, "MappingType"),
        Import(_OBSERVERS, "PerGroup"),
    ),
    "weight-only": _step(_WITH_ACTIVATIONS, "PlaceholderObserver, dtype=torch.float32, is_dynamic=False"),
    "min-max": _step(_WITH_ACTIVATIONS, "MinMaxObserver.with_args(eps=2**-12)"),
    "histogram": _step(_WITH_ACTIVATIONS, "HistogramObserver.with_args(eps=2**-12)"),
    "percentile": _step(
        _WITH_ACTIVATIONS, "PercentileObserver.with_args(eps=2**-12)", percentile_observer(_OBSERVERS)
    ),
    "symmetric": _step(_WITH_ACTIVATIONS, "qscheme=torch.per_tensor_symmetric"),
    "affine": _step(_WITH_ACTIVATIONS, "qscheme=torch.per_tensor_affine"),
    "int16": _step(
        _WITH_ACTIVATIONS,
        "MinMaxObserver.with_args(eps=2**-20), dtype=torch.int16, quant_min=-32767, quant_max=32767, "
        "qscheme=torch.per_tensor_symmetric",
    ),
}
_IMPLIED = {"dynamic": ("per-channel",), "weight-only": ("per-channel",), "int4-groups": ("dynamic",)}
WEIGHT_FORMATS = (*_WEIGHT_RANGES, "int4-groups")
_GRANULARITIES = ("per-channel", "per-tensor")
_RANGE_OBSERVERS = ("min-max", "histogram", "percentile")
_MAPPINGS = ("symmetric", "affine")
_NOT_STATIC = ("dynamic", "weight-only")
_UNDONE = {
    **dict.fromkeys(WEIGHT_FORMATS, (*WEIGHT_FORMATS, *_GRANULARITIES)),
    **dict.fromkeys(_GRANULARITIES, _GRANULARITIES),
    **dict.fromkeys(_RANGE_OBSERVERS, _RANGE_OBSERVERS),
    **dict.fromkeys(_MAPPINGS, _MAPPINGS),
    **dict.fromkeys(_NOT_STATIC, (*_NOT_STATIC, *_RANGE_OBSERVERS, *_MAPPINGS, "int16")),
    "int16": (*_RANGE_OBSERVERS, *_MAPPINGS),
}
"""The earlier candidates that each one replaces."""


def peeled(expression: ast.expr) -> tuple[ast.expr, Keys]:
    """The config inside the helpers that an earlier fix put around it, and the candidates that they are."""
    match expression:
        case ast.Call(ast.Name(name), [inner, *rest], keywords):
            arguments = ", ".join(map(ast.unparse, (*rest, *keywords)))
            for key, (helper, code) in _STEPS.items():
                if helper.name == name and f"f({arguments})" == ast.unparse(ast.parse(f"f({code.text})")):
                    core, keys = peeled(inner)
                    return core, (*keys, key)
    return expression, ()


def factory_of(source: Source, expression: ast.expr, dialect: str) -> Factory | None:
    """The factory that `expression` calls, if its arguments are plain enough to be changed."""
    if not isinstance(expression, ast.Call) or unpacks(expression):
        return None
    known = _FACTORIES.get(dialect, ())
    return next((each for each in known if is_call_of(source, expression, str(each.name.name))), None)


def switches(keys: Keys, factory: Factory, dialect: str) -> dict[str, str]:
    """The factory's arguments to set for those candidates that it offers itself."""
    offered = (factory.switches.get(key, {}) for key in _expanded(keys, dialect))
    return {name: str(value) for arguments in offered for name, value in arguments.items()}


def changed(
    change: ConfigChange, config: Code, keys: Keys, dialect: str, factory: Factory | None = None
) -> Code:
    """Applies the candidates that `factory` does not offer."""
    for key in _expanded(keys, dialect):
        if factory and key in factory.switches:
            continue
        if key.startswith(CUSTOM):
            config = change.custom_config(key)
        elif key in _STEPS:
            helper, arguments = _STEPS[key]
            if change.is_qat and "Observer" in arguments.text:
                raise NotEditableError("a plain observer would switch fake quantization off")
            config = config.inside(f"{helper.name}(", f", {arguments.text})", helper, *arguments.needs)
        else:
            raise NotEditableError(f"this quantizer has no way to say {key}")
    return config


def _expanded(keys: Keys, dialect: str) -> list[str]:
    """With the candidates that they imply, and without those that a later one replaces."""
    found: list[str] = []
    for key in keys:
        for each in (*_IMPLIED.get(key, ()), key):
            # X86's weights are per-channel as they come.
            is_so = (dialect == "x86" and each != key) or not set(found).isdisjoint(WEIGHT_FORMATS)
            if each.startswith(CUSTOM):
                found = [each]
            elif each != "default" and not (each == "per-channel" and is_so):
                found = [*(x for x in found if x != each and x not in _UNDONE.get(each, ())), each]
    # The weights come first, so that equal configs have equal code.
    return sorted(found, key=lambda key: key in _STEPS and _STEPS[key][0] is _WITH_ACTIVATIONS)
